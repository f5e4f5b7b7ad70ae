"""What was stored while every image file was encoded anew as a PNG."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from codeagent import ErrorCode, ImageAndText, ParsedImageAgent
from codeagent.store import Store
from codeagent.testing import RecordedModel, ScriptedModel
from tests.support.images import saved, solid

FIXTURES = Path(__file__).with_name("fixtures")
ASKED = ImageAndText("How many?", FIXTURES / "photo.jpg")


@pytest.mark.parametrize("format", [1, 2])
def test_a_recording_replays(format):
    assert ParsedImageAgent(int, RecordedModel(FIXTURES / f"recording_{format}_photo.json")).answer(ASKED).obj == 7


def test_a_stored_run_replays_and_is_found_by_its_input_alone(driver, tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as file:
        file.executescript((FIXTURES / "format_3_photo.sql").read_text())
    with Store(tmp_path / "runs.db") as store:
        agent = ParsedImageAgent(int, ScriptedModel([]), store=store)
        assert agent.replay("photo").unwrap().obj == 7
        assert driver.run(agent, ASKED, run_id="photo").unwrap().obj == 7
        other = ImageAndText("How many?", saved(solid("blue", (8, 16)), "jpeg"))
        assert driver.run(agent, other, run_id="photo").error.code == ErrorCode.RUN_CONFLICT


def test_an_example_keeps_the_bytes_by_which_a_store_knows_its_agent():
    agent = ParsedImageAgent(int, ScriptedModel([]), examples=[(ASKED, 7)])
    [image, _] = agent.example_messages()[0].parts
    assert image.base64 in (FIXTURES / "format_3_photo.sql").read_text()
