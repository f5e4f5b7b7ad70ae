import base64
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from codeagent import CodeAgent, ConfigurationError, InputError, NeedsClarification
from tests.support.code import everything_sent, writes

FIXTURE = Path(__file__).parent / "fixtures" / "chat.format1.json"
RANDOM = "import os\nnoise = os.urandom(8)\nresult = 1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.json"


def talk(*replies, **settings):
    return CodeAgent(writes(*replies), fix_iterations=0, fix_retries=0, **settings).conversation()


def kept(path, *replies, **settings):
    with talk(*replies, **settings) as chat:
        for number in range(len(replies)):
            chat.run(f"Question {number}")
            chat.save(path)


@dataclass
class Till:
    charges: list = field(default_factory=list)

    def charge(self, amount: int) -> int:
        self.charges.append(amount)
        return len(self.charges)


def test_format_1_still_resumes(path):
    shutil.copy(FIXTURE, path)
    till = Till()
    with talk("[receipt, total]", symbols={"prices": [1, 3, 5], "charge": till.charge}) as chat:
        assert chat.resume(path) == []
        assert chat.program.question == "Charge the total."
        assert (chat.ask("Well?").value, till.charges) == ([1, 9], [])
        assert "Charge the total." in everything_sent(chat.agent.model)
        assert ">9</p>" in chat.save_report(path.with_suffix(".html")).read_text()


def test_variables_come_back_and_no_call_is_repeated(driver, path, df):
    symbols = {"df": df, "charge": (till := Till()).charge}
    first = (
        "import random\ndf['draw'] = random.random()\nreceipt = charge(5)\nopen('a.txt', 'w').write('kept')\ndf.draw[0]"
    )
    with talk(first, "receipt = 0\n1 / 0", symbols=symbols) as chat:
        draw = driver.answer(chat, "First \udc80").value
        driver.run(chat, "Doomed")
        driver.call(chat, "save", path)
    with talk("[df.draw[0], receipt, open('a.txt').read(), charge(5)]", symbols=symbols) as again:
        assert driver.call(again, "resume", path) == []
        assert (again.history, again.entries) == (chat.history, chat.entries)
        assert (driver.answer(again, "Next").value, till.charges) == ([draw, 1, "kept", 2], [5, 5])


def test_code_that_runs_differently_loses_only_what_follows_and_its_effects_are_told(path):
    symbols = {"charge": (till := Till()).charge}
    kept(path, "x = result = 1", f"charge(5)\n{RANDOM}", symbols=symbols)
    with talk("y = result = [x, 'noise' in dir()]", symbols=symbols) as chat:
        with pytest.raises(InputError, match="noise came out differently"):
            chat.resume(path)
        [loss] = chat.resume(path, accept_changes=True)
        assert "urandom" in loss and (chat.ask("Next").value, till.charges) == ([1, False], [5])
        assert "charge(5) -> 1" in everything_sent(chat.agent.model)
        cells = json.loads(chat.save_notebook(path.with_suffix(".ipynb")).read_text())["cells"]
    code = [cell["source"].split()[0] for cell in cells[2:] if cell["cell_type"] == "code"]
    assert code == ["x", "y"] and "is left out" in cells[4]["source"]


def test_an_iterator_does_not_outlast_its_process(path):
    def rows():
        yield from range(3)

    kept(path, "result = sum(rows())", symbols={"rows": rows})
    with talk(symbols={"rows": rows}) as chat, pytest.raises(InputError, match="called rows"):
        chat.resume(path)


def test_hidden_fields_are_not_saved(path):
    class Account(BaseModel):
        name: str
        token: str = Field(exclude=True)

    symbols = {"account": lambda: Account(name="Ann", token="MARKED")}
    kept(path, "mine = account()\nmine.name", symbols=symbols)
    [call] = json.loads(path.read_text())["cells"][0]["calls"]
    assert b"Ann" in (value := base64.urlsafe_b64decode(call["value"])) and b"MARKED" not in value
    with talk("mine.name", symbols=symbols) as chat:
        assert (chat.resume(path), chat.ask("Who?").value) == ([], "Ann")


def test_a_private_agent_is_not_shown_the_earlier_answers(path, df):
    kept(path, "df.city[1]", symbols={"df": df})
    with talk("len(df)", symbols={"df": df}, private=True) as chat:
        chat.resume(path)
        chat.ask("Rows?")
    assert "Question 0" in everything_sent(chat.agent.model) and "Lima" not in everything_sent(chat.agent.model)


def test_only_a_private_agent_resumes_a_private_chat(path, df):
    kept(path, "len(df)", symbols={"df": df}, private=True)
    with talk(symbols={"df": df}) as chat, pytest.raises(ConfigurationError, match="private=True"):
        chat.resume(path)


def test_a_copied_number_is_still_known_as_one(path, df):
    kept(path, "df.fare.sum()", symbols={"df": df})
    with talk("9.0 / len(df)", symbols={"df": df}) as chat:
        chat.resume(path)
        assert "uses 9" in chat.ask("Mean?").program.why_typed_in


def test_a_question_back_is_a_turn(driver):
    with talk(NeedsClarification("Which year?"), "2025") as chat:
        assert driver.run(chat, "Takings?").error.question == "Which year?"
        driver.answer(chat, "The last")
        assert chat.program.question == "Takings? (Which year?) The last"
    assert [each.text for each in chat.agent.model.requests[-1].messages[1:3]] == ["Takings?", "Which year?"]


def test_two_conversations_do_not_overwrite_each_other(path):
    kept(path, "x = 1")
    with talk("y = 2") as one, talk() as other:
        one.resume(path), other.resume(path)
        one.ask("Q")
        one.save(path)
        with pytest.raises(InputError, match="Something else"):
            other.save(path)
        with pytest.raises(ConfigurationError, match="new conversation"):
            one.resume(path)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"format": 1', '"format": 2', "format 2"),
        ('"cells"', '"sells"', "damaged"),
        ('"arguments": "', '"arguments": "AAAA', "damaged"),
        ("{", "", "damaged"),
    ],
)
def test_a_damaged_file_is_refused(path, old, new, complaint):
    path.write_text(FIXTURE.read_text().replace(old, new, 1))
    with talk() as chat, pytest.raises(InputError, match=complaint):
        chat.resume(path)
