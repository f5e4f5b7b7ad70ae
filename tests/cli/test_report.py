from pathlib import Path

import pytest

from tests.support.cli import codeagent
from tests.support.model_server import Status


def test_a_report_names_the_file_and_what_was_left_out_of_it(rides, tmp_path):
    Path(rides).write_text(f"Rides in March\n\n{Path(rides).read_text()}")
    ended = codeagent(
        "ask", "Total?", tmp_path / rides, "--report", "new/out.html", replies=["result = df.price.sum()"]
    )
    page = Path("new/out.html").read_text()
    assert (ended.code, f"Saved {Path('new/out.html')}" in ended.out) == (0, True)
    assert ">12.0</p>" in page and "Data: rides.csv" in page and "Notes on the data" in page


@pytest.mark.parametrize(("reply", "code", "said"), [("df.tip", 1, "AttributeError"), (Status(400), 3, "Scripted")])
def test_a_failed_run_has_a_report_too(rides, reply, code, said):
    assert codeagent("ask", "Tips?", rides, "--report", "out.html", replies=[reply]).code == code
    page = Path("out.html").read_text()
    assert "Tips?</h1>" in page and "Data: rides.csv" in page and "No answer" in page and said in page


def test_a_name_that_is_taken_is_refused_before_the_model_is_asked(rides):
    before = Path(rides).read_text()
    ended = codeagent("ask", "Total?", rides, "--report", rides, replies=["1"])
    assert (ended.code, ended.requests, Path(rides).read_text()) == (2, [], before)
