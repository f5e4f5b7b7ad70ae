import json
import pickle

import pytest

from codeagent import Cited, CodeAgent, ConfigurationError, Document, InputError, ParsedAgent, ParseError
from codeagent.documents.cited import require_quotes
from codeagent.testing import ScriptedModel
from tests.support.pdfs import SCAN, pdf

PAGES = {1: "The \ufb01rm\u2019s main-\ntenance   fee is 100.50 and the", 2: "deposit is 10 a month"}


def cite(page, quote):
    return json.dumps({"answer": {"value": 900, "page": page, "quote": quote}})


@pytest.mark.parametrize("quote", ["firm's maintenance fee", "fee is 100.50", "and the deposit is 10"])
def test_an_honest_copy_is_found(quote):
    require_quotes([Cited(value="fee", page=1, quote=quote)], [PAGES])
    with pytest.raises(ParseError, match=r"not on page 2\. It is on page 1"):
        require_quotes([Cited(value="fee", page=2, quote=quote)], [PAGES])


@pytest.mark.parametrize(
    "quote", ["", " ", "fee is 10", "fee is 100", "50 and the", "fee is 10050", "rent", "e", "nance fee", "fee i"]
)
def test_anything_else_is_not(quote):
    with pytest.raises(ParseError, match="not on page 1"):
        require_quotes({"fee": Cited(value="fee", page=1, quote=quote)}, [PAGES])


@pytest.mark.parametrize(
    ("value", "quote"),
    [
        (1200.5, "EUR 1.200,50"),
        (1200.5, "1\u202f200,50"),
        (1200, "CHF 1\u2019200"),
        (0.15, "15%"),
        (0.15, "15 percent"),
        (2024, "15.01.2024"),
        ("197.50", "197.5"),
        (1_500_000, "1.5 million"),
        (0.00002, "0.00002 g"),
        (-45, "(45.00)"),
        (120, "\u0661\u0662\u0660"),
    ],
)
def test_a_number_must_be_one_that_its_quote_shows(value, quote):
    require_quotes(Cited(value=value, page=1, quote=quote), [{1: quote}])
    with pytest.raises(ParseError, match="does not show 77"):
        require_quotes(Cited(value=77, page=1, quote=quote), [{1: quote}])


@pytest.mark.parametrize(
    ("value", "quote"), [(19750, "Due: 197.50"), (120050, "EUR 1.200,50"), (12, "1,200 recent"), (1500, "15 days")]
)
def test_a_misplaced_decimal_point_is_refused(value, quote):
    with pytest.raises(ParseError, match=f"does not show {value}"):
        require_quotes(Cited(value=value, page=1, quote=quote), [{1: quote}])


def test_a_number_in_words_and_a_script_without_spaces_can_be_quoted():
    require_quotes([Cited(value=3, page=1, quote=each) for each in ("three", "三年")], [{1: "three years 期限三年整"}])


def test_a_label_alone_does_not_show_an_amount():
    with pytest.raises(ParseError, match="does not show"):
        require_quotes(Cited(value=179.5, page=1, quote="Total"), [{1: "Total 197.50"}])


def test_a_subclass_is_checked_too():
    class Rated(Cited[int]):
        confidence: float

    reply = json.dumps({"value": 900, "page": 1, "quote": "It costs 900", "confidence": 1})
    assert "not on page 1" in ParsedAgent(Rated, ScriptedModel([reply]), retries=0).run("Rent is 900").error.message


def test_code_cannot_give_a_citation_that_nothing_checks():
    with pytest.raises(ConfigurationError, match="would not be checked"):
        CodeAgent(ScriptedModel([]), output_type=list[Cited[int]])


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
