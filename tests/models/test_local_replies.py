import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codeagent.models.local_replies import LocalDecoder

CALL = '<tool_call>\n{"name": "stock", "arguments": {"item": "bolt"}}\n</tool_call>'
BOLT = ("stock", {"item": "bolt"})


@pytest.mark.parametrize(
    ("written", "text", "calls"),
    [
        ("\n\nThere are 40.\n\nOr 41.", "There are 40.\n\nOr 41.", []),
        (" \n\n    indented", "    indented", []),
        ("1 < 2, and <tool", "1 < 2, and <tool", []),
        (f"\n{CALL}\n", "", [BOLT]),
        (f"Let me see.{CALL}\n{CALL}\nThere are 7.", "Let me see.", [BOLT, BOLT]),
        (CALL.removesuffix("</tool_call>"), "", [BOLT]),
        (CALL.replace("bolt", "</tool_call><tool_call>"), "", [("stock", {"item": "</tool_call><tool_call>"})]),
        ('<tool_call>{"name": "now"}</tool_call>', "", [("now", {})]),
        (f'<tool_call>{{"name": "stock", x}}</tool_call>{CALL}', "", [("stock", '{"name": "stock", x}'), BOLT]),
        ("<tool_call>", "", [("unknown", "")]),
    ],
)
@given(cuts=st.lists(st.integers(0, 100)))
def test_a_reply_is_the_same_however_it_arrives(written, text, calls, cuts):
    decoder, deltas, edges = LocalDecoder("m", reads_calls=True), [], [0, *sorted(cuts), None]
    for start, end in pairwise(edges):
        decoder.feed_to(
            deltas.append, {"choices": [{"delta": {"content": written[start:end]}, "finish_reason": "stop"}]}
        )
    deltas += decoder.flush()
    reply = decoder.end()
    assert reply.text == "".join(delta.text for delta in deltas) == text
    assert [(call.name, json.loads(call.arguments)) for call in reply.message.tool_calls] == calls


def test_without_tools_a_tag_is_text():
    decoder = LocalDecoder("m", reads_calls=False)
    assert [delta.text for delta in (*decoder.gather(f"\n{CALL}"), *decoder.flush())] == [CALL]
