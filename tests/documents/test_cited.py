import json
import pickle

import pytest

from codeagent import Cited, Document, InputError, ParsedAgent, ParseError
from codeagent.documents.cited import require_quotes
from codeagent.testing import ScriptedModel
from tests.support.pdfs import SCAN, pdf

PAGES = {1: "The \ufb01rm\u2019s main-\ntenance   fee is 100.50 and the", 2: "deposit is 10 a month"}


def cite(page, quote):
    return json.dumps({"answer": {"value": 900, "page": page, "quote": quote}})


@pytest.mark.parametrize("quote", ["firm's maintenance fee", "fee is 100.50", "and the deposit is 10"])
def test_an_honest_copy_is_found(quote):
    require_quotes([Cited(value=1, page=1, quote=quote)], [PAGES])
    with pytest.raises(ParseError, match=r"not on page 2\. It is on page 1"):
        require_quotes([Cited(value=1, page=2, quote=quote)], [PAGES])


@pytest.mark.parametrize("quote", ["", " ", "fee is 10", "fee is 100", "50 and the", "fee is 10050", "rent"])
def test_anything_else_is_not(quote):
    with pytest.raises(ParseError, match="not on page 1"):
        require_quotes({"fee": Cited(value=1, page=1, quote=quote)}, [PAGES])


def test_a_wrong_quote_or_page_goes_back_to_the_model(driver):
    model = ScriptedModel([cite(2, "Rent: 900"), cite(1, "Rent is 900"), cite(2, "Rent is 900")])
    rent = driver.answer(ParsedAgent(Cited[int], model), Document(pdf(["Lease"], ["Rent is 900"]))).obj
    assert (rent.value, rent.page) == (900, 2)
    assert "It is on page 2" in model.requests[2].messages[-1].text


def test_a_quote_comes_from_the_input_and_not_from_the_first_stage():
    model = ScriptedModel(["It costs 900", cite(1, "It costs 900"), cite(1, "Rent is 900")])
    assert ParsedAgent(Cited[int], model, single_stage=False).answer("Rent is 900").obj.quote == "Rent is 900"


def test_a_scan_cannot_be_cited():
    model = ScriptedModel([])
    model.reads_images = True
    with pytest.raises(InputError, match="no text against which"):
        ParsedAgent(Cited[int], model).answer(Document(pdf(SCAN)))


def test_a_citation_can_come_back_from_another_process():
    rent = ParsedAgent(Cited[int], ScriptedModel([cite(1, "900")])).answer("Rent is 900").obj
    assert pickle.loads(pickle.dumps(rent)) == rent
