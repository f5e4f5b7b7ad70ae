import json
from datetime import date
from decimal import Decimal

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from codeagent import InputError
from codeagent.learning import read_cases
from codeagent.learning.cases import matches
from tests.support.cases import CASES, needs_cases


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "cases.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
        return read_cases(tmp_path / "cases.jsonl")

    return read


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"expect": 39.20702541}, [39.207, 39.21], [39.2, "39.20702541", None, float("nan"), float("inf")]),
        ({"expect": 1234567.89}, [1234567.8900001], [1234566.89]),
        ({"expect": 0.00012}, [0.000120001], [0.0001, 0]),
        ({"expect": 0.0}, [0, 1e-17], [0.001, False]),
        ({"expect": 2**53 + 1}, [2**53 + 1], [2**53, 10**400]),
        ({"expect": 1}, [1.0], [True, 1.00001]),
        ({"expect": 200, "type": "float"}, [200.001], [200.1]),
        ({"expect": 34.65, "tolerance": 0.005}, [34.646, 34.655], [34.644]),
        ({"expect": True}, [True], [1, "True"]),
        ({"expect": "S"}, ["S", " S\n"], ["s", ["S"]]),
        ({"expect": None, "type": "float | None"}, [None], [0.0]),
        ({"expect": "2026-03-02", "type": "date"}, [date(2026, 3, 2)], [date(2026, 2, 3)]),
        ({"expect": "1.50", "type": "Decimal"}, [Decimal("1.5")], [Decimal("1.51")]),
        ({"expect": ["2026-03-02", 2.5]}, [(date(2026, 3, 2), 2.50001)], [[2.5, "2026-03-02"], ["2026-03-02"]]),
        ({"expect": ["a", "b"], "type": "set[str]"}, [{"b", "a"}], [{"a"}]),
        ({"expect": [9.99, 2], "type": "set[float]", "tolerance": 0.1}, [{10.0, 2.0}], [{10.2, 2.0}, {2.0}, {2, "a"}]),
        ({"expect": {"1": 0.5}}, [{1: 0.50001}], [{1: 0.5, 2: 0}, {}, {1: 0.6}]),
        (
            {"expect": [{"city": "Oslo", "n": 2}], "type": "table"},
            [pd.DataFrame({"n": [2], "city": "Oslo"}), pd.DataFrame({"n": [2]}, pd.Index(["Oslo"], name="city"))],
            [pd.DataFrame({"n": [3], "city": "Oslo"}), pd.DataFrame()],
        ),
    ],
)
def test_right_and_wrong_answers(read, row, right, wrong):
    [case] = read("", json.dumps({"question": "?", **row}), "")
    assert [case.accepts(value) for value in right + wrong] == [True] * len(right) + [False] * len(wrong)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


@given(VALUES)
def test_a_value_matches_itself_and_not_its_wrapping(value):
    assert matches(value, value) and not matches([value], value) and not matches(value, [value])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"question": "?"', "Invalid JSON"),
        ("[1]", "one JSON object"),
        ('{"question": "?"}', "expect: Field required"),
        ('{"question": " ", "expect": 1}', "question"),
        ('{"question": "?", "expect": 1, "tolerence": 1}', "tolerence"),
        ('{"question": "?", "expect": 1, "tolerance": -1}', "tolerance"),
        ('{"question": "?", "expect": NaN}', "expect"),
        ('{"question": "?", "expect": null}', "give its `type`"),
        ('{"question": "?", "expect": 1, "type": "number"}', "not a known type"),
        ('{"question": "?", "expect": 1.5, "type": "int"}', "no answer could be right"),
        ('{"question": "?", "expect": 1, "type": "table"}', "list of rows"),
        ('{"question": "?", "expect": 1, "table": "gone.csv"}', "gone.csv"),
        ('{"question": "?", "expect": 1, "table": ""}', "table"),
        ('{"question": "?", "expect": ' + "[" * 5000, "Invalid JSON"),
    ],
    ids=lambda text: text[:60],
)
def test_a_bad_case_is_named(read, line, said):
    with pytest.raises(InputError, match=f"(?s)line 2: .*{said}"):
        read('{"question": "Fine?", "expect": 1}', line)


def test_a_file_that_is_empty_or_absent(read, tmp_path):
    with pytest.raises(InputError, match="holds no case"):
        read("")
    with pytest.raises(InputError, match="No such file"):
        read_cases(tmp_path / "gone.jsonl")


@needs_cases
def test_the_outside_questions_are_cases():
    cases = read_cases(CASES / "questions.jsonl", CASES / "dabench/da-dev-tables")
    assert {case.type for case in cases} == {"float", "int", "str"}


def test_questions_in_a_table(tmp_path):
    rows = ["question;expect;type;tolerance", "Mean?;4.50;;0.1", "Code?;4.50;str;", "Any?;TRUE;;", "Who?;;str | None;"]
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    assert [(case.expect, case.type, case.tolerance) for case in read_cases(tmp_path / "cases.csv")] == [
        (4.5, "float", 0.1),
        ("4.50", "str", None),
        (True, "bool", None),
        (None, "str | None", None),
    ]
