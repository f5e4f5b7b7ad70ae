"""A message holds only what can be sent."""

import pytest

from codeagent import ImageAndText, InputError, Message


@pytest.mark.parametrize("junk", [ImageAndText("Look", b"png"), b"png", None, 5, ["a"], {"text": "a"}])
def test_what_is_no_part_is_refused(junk):
    for make in (Message.user, Message.assistant, lambda part: Message("user", (part,))):
        with pytest.raises(InputError, match=f"cannot hold this {type(junk).__name__}"):
            make(junk)
