import pytest

from codeagent.typed.scan import without_reasoning

DRAFT, CODE = "```python\npay(1)\n```", "```python\npay(2)\n```"
TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<thought>", "</thought>"), ("◁think▷", "◁/think▷")]


@pytest.mark.parametrize(("start", "end"), TAGS)
@pytest.mark.parametrize(
    ("reply", "left"),
    [
        (f"\n START{DRAFT}END{CODE}", CODE),
        (f"STARTaEND START{DRAFT}END\n{CODE}", CODE),
        (f"{DRAFT}\nEND\n{CODE}", CODE),
        (f"Sure. START{DRAFT}END\n{CODE}", CODE),
        (f"{CODE}\nSTART{DRAFT}END\nDone.", CODE),
        (f"START```python\ns.split('END')\n```{DRAFT}END{CODE}", CODE),
        (f"START```python\npay(1)END{CODE}", CODE),
        ('START{"tag": "END", "n": 1}END{"n": 2}', '{"n": 2}'),
        ('STARTIt is 5" or "sixEND{"n": 2}', '{"n": 2}'),
        (f"START{DRAFT}", ""),
        (f"{DRAFT}END", ""),
    ],
)
def test_reasoning_is_removed(start, end, reply, left):
    assert without_reasoning(reply.replace("START", start).replace("END", end)).strip() == left


@pytest.mark.parametrize(
    "reply",
    [
        "```python\ntext = '''\n</think>\n'''\n```",
        "```python\ntext = '''\n</think>\n'''",
        '{"text": "a</think>```b```"}',
        "Wrap it in <think> and </think> tags.",
    ],
)
def test_a_quoted_tag_is_content(reply):
    assert without_reasoning(reply) == reply
