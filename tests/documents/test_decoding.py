import os
import zlib
from pathlib import Path

import pytest

from codeagent import ChatAgent, Document, InputError, ParsedAgent
from codeagent.core import pdfs
from codeagent.core.jsonable import jsonable
from codeagent.testing import ScriptedModel
from tests.support.pdfs import SCAN, drawn, pdf
from tests.support.windows import ON_WINDOWS

WHOLE = pdf(["Hello"])
LOCKED = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"


def test_a_cell_stays_under_its_heading():
    rows = [{40: "Date", 300: "Debit", 400: "Credit"}, {40: "1 May", 300: "5.00"}, {400: "7.00"}]
    head, debit, credit, prose = Document(pdf([*rows, "I owe £5 to a café"])).part().texts[0].splitlines()
    assert (debit.index("5.00"), credit.index("7.00")) == (head.index("Debit"), head.index("Credit"))
    assert prose == "I owe £5 to a café"


@pytest.mark.parametrize("turn", ["", "0 1 -1 0 612 0 cm", "0 -1 1 0 0 792 cm"])
def test_a_table_that_is_drawn_column_by_column_is_read_row_by_row(turn):
    names = "BT /F 9 Tf 40 500 Td (Rope) Tj 0 -12 Td (Oar) Tj 0 -12 Td (Buoy) Tj ET"
    counts = "BT /F 9 Tf 300 500 Td (1) Tj 0 -24 Td (3) Tj ET"
    rows = Document(pdf(f"{turn} {names} {counts}")).part().texts[0].splitlines()
    assert [row.split() for row in rows] == [["Rope", "1"], ["Oar"], ["Buoy", "3"]]


def test_columns_of_prose_are_read_one_after_the_other():
    left, right = ([f"This is line {n} of the {side} column of a page" for n in range(3)] for side in ("left", "right"))
    page = drawn(left) + "\n" + drawn([{320: line} for line in right])
    assert Document(pdf(page)).part().texts[0].splitlines() == left + right


def test_a_filled_in_field_stands_beside_its_label():
    field = "/Annots [<< /Subtype /Widget /FT /Tx /T (n) /V (Ada) /Rect [140 756 300 770] /DA (/Helv 9 Tf 0 g) /F 4 >>]"
    form = pdf(["Name:", "Town:"], page_keys=field).replace(b"/Catalog", b"/Catalog /AcroForm << /Fields [] >>")
    assert Document(form).part().texts[0].split() == ["Name:", "Ada", "Town:"]


def test_the_text_is_what_a_viewer_shows():
    text = Document(pdf(["A well-", "known firm", {900: "Off the page"}])).part().texts[0]
    assert text == "A well-\nknown firm"


def test_scans_are_told_from_blank_pages_and_from_those_with_ocr():
    stamp = drawn(["Scanned by the post room on 3 May"])
    assert Document(pdf(["Text"], "", SCAN, f"{SCAN} {stamp}", f"{SCAN} 3 Tr {stamp}")).part().scans == (3, 4)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"<html>", "does not begin with %PDF-"),
        (WHOLE[:200], "is damaged"),
        (pdf(["Whole"], zlib.compress(drawn(["Pay 100"]).encode(), 0).replace(b"Td", b"??")), "is damaged"),
        (pdf(["Secret"], trailer=LOCKED), "is encrypted"),
        (pdf(*[""] * 2001), "2,001 pages, and the limit is 2,000"),
    ],
    ids=["other", "cut", "one page", "encrypted", "long"],
)
def test_a_bad_file_is_refused_by_name(data, problem):
    error = ChatAgent(ScriptedModel([])).run(Document(data, "bill.pdf")).error
    assert isinstance(error, InputError) and error.message.startswith("bill.pdf ") and problem in error.message


def test_a_bomb_ends_only_the_decoder(monkeypatch):
    monkeypatch.setattr(pdfs, "MOST_MEMORY", 150 * 2**20)
    assert Document(WHOLE).part().texts == ("Hello",)
    packer, spaces = zlib.compressobj(1), b" " * 2**20
    bomb = b"".join(packer.compress(spaces) for _ in range(200)) + packer.compress(drawn(["End"]).encode())
    with pytest.raises(InputError, match="more than 150 MB"):
        Document(pdf(["Hello"], bomb + packer.flush())).part()


def test_decoding_has_a_limit_of_time(monkeypatch):
    monkeypatch.setattr(pdfs, "SECONDS", 0.001)
    with pytest.raises(InputError, match="within the limit"):
        Document(WHOLE).part()


def test_only_a_path_in_a_document_names_a_file(tmp_path):
    (os.mkdir if ON_WINDOWS else os.mkfifo)(pipe := tmp_path / "pipe.pdf")
    agent = ParsedAgent(int, ScriptedModel([]))
    with pytest.raises(InputError, match="cannot be a str"):
        Document("a.pdf")
    assert "Document(...)" in agent.run(Path("a.pdf")).error.message
    assert "No such file" in agent.run(Document(tmp_path / "gone.pdf")).error.message
    assert "is not a file" in agent.run(Document(pipe)).error.message
    assert jsonable([Document(pipe)]) == [{"document": "pipe.pdf"}]
