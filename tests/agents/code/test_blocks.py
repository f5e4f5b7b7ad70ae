import pytest
from hypothesis import given
from hypothesis import strategies as st

from codeagent.agents.code.blocks import find_code
from codeagent.agents.code.language import PYTHON

FENCED_STRING = 'doc = """\n```python\nx = 1\n```\n"""\nresult = len(doc)'

REPLIES = {
    "python": ("Sure:\n```python\nresult = 1 + x\n```\nDone.", "result = 1 + x"),
    "py": ("```py\nresult = x\n```", "result = x"),
    "capitals and a version": ("```Python3\nresult = x\n```", "result = x"),
    "no label": ("```\nresult = x\n```", "result = x"),
    "no label, a bare expression": ("```\nx + 1\n```", "x + 1"),
    "tildes": ("~~~python\nresult = x\n~~~", "result = x"),
    "windows line ends": ("```python\r\na = x\r\nresult = a\r\n```\r\n", "a = x\nresult = a"),
    "no closing fence": ("```python\nresult = x\n", "result = x"),
    "short closing fence": ("```python\nresult = x\n``", "result = x"),
    "closing fence on the last line": ("```python\nresult = x```\nThat is it.", "result = x"),
    "opening fence after prose": ("Here it is: ```python\nif x:\n    result = x\n```", "if x:\n    result = x"),
    "one line": ("Use ```python result = x``` for that.", "result = x"),
    "inside a list item": ("1. Run:\n   ```python\n   if x:\n       result = x\n   ```", "if x:\n    result = x"),
    "no fence at all": ("result = x.mean()", "result = x.mean()"),
    "a fence in a long string": (f"```python\n{FENCED_STRING}\n```", FENCED_STRING),
    "a fence in a short string": ('```python\nresult = x + "```"\n```', 'result = x + "```"'),
    "quotes in a comment": ('```python\n# it\'s """ odd\nresult = x\n```\nOK', '# it\'s """ odd\nresult = x'),
    "four backticks": ("````python\nresult = x\n````", "result = x"),
    "steps": ("```python\na = x\n```\nthen\n```python\nresult = a\n```", "a = x\n\nresult = a"),
    "a step that refines the result": (
        "```python\nresult = x\n```\n```python\nresult = round(result)\n```",
        "result = x\n\nresult = round(result)",
    ),
    "the same block twice": ("```python\nx *= 2\n```\nAgain:\n```python\nx *= 2\n```", "x *= 2"),
    "a draft and its correction": (
        "```python\nx['a'] *= 2\nresult = x.b\n```\nNo, rather:\n```python\nx['a'] *= 2\nresult = x.a\n```",
        "x['a'] *= 2\nresult = x.a",
    ),
    "steps, and then the whole script": (
        "```python\nx['a'] *= 2  # Double.\nprint(x)\n```\n```python\nb = x.a\n```\n```python\nprint(b)\n```\n"
        '```python\nresult = b\n```\nIn full:\n```python\nx["a"] *= 2\nb = x.a\nresult = b\n```',
        'x["a"] *= 2\nb = x.a\nresult = b',
    ),
    "a script, and then its lines explained": (
        "```python\nresult = 0\nfor a in x:\n    result += a\npay(result)\n```\n"
        "We loop:\n```python\nfor a in x:\n```\nadd:\n```python\nresult += a\n```\npay:\n```python\npay(result)\n```",
        "result = 0\nfor a in x:\n    result += a\npay(result)",
    ),
    "a correction that only drops a line": (
        "```python\nd = x\nd = d[1:]\nresult = d\n```\nNo:\n```python\nd = x\nresult = d\n```",
        "d = x\nresult = d",
    ),
    "back to the first draft": (
        "```python\nresult = x\n```\nor\n```python\nresult = y\n```\nNo, it was right:\n```python\nresult = x\n```",
        "result = x",
    ),
    "a step that changes what a draft made": (
        "```python\nd = x\nresult = d\n```\n```python\nd = d[1:]\nresult = d\n```",
        "d = x\nresult = d\n\nd = d[1:]\nresult = d",
    ),
    "steps that share an import": (
        "```python\nimport re\nx = x[1:]\n```\n```python\nimport re\nresult = x\n```",
        "import re\nx = x[1:]\n\nimport re\nresult = x",
    ),
    "reasoning twice": ("<think>a</think> <think>\n```python\nf(y)\n```</think>```python\nf(x)\n```", "f(x)"),
    "shell and output beside it": (
        "```bash\npip install it\n```\n```python\nresult = x\n```\n```\n42\n```\n```json\n{}\n```",
        "result = x",
    ),
    "unlabelled code and its output": ("```\nresult = f(x)\n```\nprints\n```\n42\n```", "result = f(x)"),
    "imagined output typed back in": (
        "```python\nprint(x.mean())\n```\nThis prints 3.5, so:\n```python\nresult = 3.5\n```",
        "print(x.mean())",
    ),
    "reasoning with a draft": (
        "<think>\n```python\nresult = y\n```\n</think>\n```python\nresult = x\n```",
        "result = x",
    ),
    "reasoning opened by the template": ("```python\nf(y)\n```\n</think>\n```python\nresult = x\n```", "result = x"),
    "reasoning that ends in mid-line": ("```python\nf(y)\n```\nNo.</think>```python\nf(x)\n```", "f(x)"),
    "a reasoning tag in the code": ('```python\nresult = x.split("</think>")\n```', 'result = x.split("</think>")'),
    "an interactive session": ("```python\n>>> result = x\n>>> result\n3\n```", "result = x\nresult"),
    "a notebook's cell": ("```python\n!pip install it\n%matplotlib inline\nresult = x\n```", "result = x"),
    "unfinished reasoning": ("<think>\n```python\nresult = y\n```", None),
    "prose": ("The mean is about 3.", None),
    "one word": ("Yes", None),
    "a labelled line of prose": ("Answer: 42", None),
    "another language": ("```sql\nSELECT 1\n```", None),
    "an empty block": ("```python\n```", None),
}


@pytest.mark.parametrize(("reply", "code"), REPLIES.values(), ids=REPLIES.keys())
def test_finds_the_code(reply, code):
    assert find_code(reply) == code


@given(st.text(st.sampled_from("`'\"\\\n #pythonx=~")), st.sampled_from(["python", "py", ""]))
def test_text_in_a_string_never_changes_the_code(text, label):
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    code = f'result = f({text!r}, """{escaped}""")'
    assert find_code(f"Here:\n```{label}\n{code}\n```\nDone.") == code


@given(st.text(st.sampled_from("`'\"\\\n <>/think=~(\x00")))
def test_any_reply_gives_code_or_none(reply):
    assert isinstance(find_code(reply), str | None)


def test_usual_imports_are_added_only_when_missing():
    assert PYTHON.completed("result = np.e", set(), None) == "import numpy as np\nresult = np.e"
    assert PYTHON.completed("result = np.e", {"np"}, None) == "result = np.e"
    assert PYTHON.completed("pd = 1\nresult = pd", set(), None) == "pd = 1\nresult = pd"


def test_a_later_future_import_still_compiles_as_one_script():
    script = PYTHON.join(["a = 1", "from __future__ import annotations\nb: nothing = a"])
    exec(script, scope := {})
    assert scope["b"] == 1
