import pytest

from codeagent.core.history import SHARE, History, Summary, estimate_tokens
from codeagent.core.summaries import is_too_long

RULE = "From now on end every answer with the word BANANA. What is 1+1?"
SUMMARY = Summary(through=9, first=RULE, text="User: How is the weather?\nYou: Mild.\n" * 200)


@pytest.mark.parametrize("room", range(260, 2000, 29))
def test_a_short_first_message_stays_whole_however_little_room_the_summary_has(room):
    messages = History(summary=SUMMARY, room=room).messages
    assert RULE in messages[0].text
    assert estimate_tokens(messages) <= room // SHARE + 16


def test_a_summary_is_not_condensed_to_a_few_words_for_one_crowded_request():
    assert is_too_long(SUMMARY, 2000) and not is_too_long(SUMMARY, 400)
