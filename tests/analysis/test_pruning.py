import pytest

from codeagent.analysis.pruning import without_looks

LAST = "print(len(df))\nresult = df.x.sum() + kept"


@pytest.mark.parametrize(
    "look",
    [
        "print(df.x.quantile([0.1, 0.9]))",
        "# What is there?\ndf.head()",
        "a = df.x.unique()\nb = a[:3]\nprint(b)",
        "for name in df:\n    print(df[name].nunique())",
        "result = df.y.mean()",
    ],
)
def test_a_look_goes(look):
    assert without_looks(f"{look}\n\n{LAST}", LAST) == LAST


@pytest.mark.parametrize(
    "step",
    [
        "import numpy as np",
        "a = 1\nkept = a",
        "df = df.dropna()",
        "df['x'] = 1",
        "df.dropna(inplace=True)",
        "y = df.pop('y')",
        "axes = df.plot()",
        "assert df.x.is_unique",
        "def clean(): return limit\nlimit = 3\nx = clean()",
        "a = 1; kept = 2",
        "a = df\ndel a['y']",
    ],
)
def test_a_step_stays(step):
    assert without_looks(f"{step}\nprint(1)\n\n{LAST}", LAST) == f"{step}\n{LAST}"


@pytest.mark.parametrize("last", ["db.sql('SELECT * FROM big JOIN df USING (id)')", "big.query('id in @df.id')"])
def test_a_step_that_only_a_query_reads_stays(last):
    code = f"df = df.drop_duplicates()\n\n{last}"
    assert without_looks(code, last) == code
