"""A cell that is too long for the row model is judged in pieces."""

import re

import pandas as pd

from codeagent import ask
from codeagent.testing import ScriptedModel
from tests.support.pdfs import reader


def test_each_piece_of_a_long_cell_comes_with_the_question():
    lines = [f"line {n} is late" for n in range(2000)]
    code, rows = ScriptedModel(["result = judge(df.note, 'Is it bad?').sum()"]), reader(2000, lambda text: True)
    result = ask("How many?", pd.DataFrame({"note": ["\n".join(lines)]}), model=code, row_model=rows)
    pieces = [request.messages[-1].text for request in rows.requests]
    assert (result.value, result.warnings) == (1, ())
    assert len(pieces) > 1
    assert all(each.rfind("Is it bad?") > each.rfind("is late") > 0 for each in pieces)
    assert {line for each in pieces for line in re.findall(r"line \d+ is late", each)} == set(lines)
