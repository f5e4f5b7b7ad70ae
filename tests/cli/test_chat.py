import json
import os
import re
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.cli import COMMAND, codeagent, coding_server, start
from tests.support.model_replies import Say
from tests.support.windows import windows_lacks

OSLO = "oslo = df[df.city == 'Oslo']\nresult = len(oslo)"


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_variables_and_history_outlast_a_failed_question(rides):
    replies = [
        "oslo = df[df.city == 'Oslo']\nresult = len(oslo)",
        "del oslo\nraise NoAnswer('no tips')",
        "result = oslo.price.sum()",
    ]
    ended = codeagent("chat", rides, replies=replies, stdin="How many in Oslo?\n\nTips?\nTheir total?\nexit\nUnasked\n")
    assert "Answer:\n2\n" in ended.out and "Answer:\n9.5\n" in ended.out
    assert (ended.code, len(ended.requests)) == (1, 3)
    assert "no tips" in ended.err and "How many in Oslo?" in str(ended.requests[-1].body)


def test_a_private_chat_does_not_repeat_its_answers_to_the_model(rides):
    ended = codeagent("chat", rides, "--private", replies=["result = df.city[0]"], stdin="First?\nAgain?\n")
    assert (ended.code, len(ended.requests)) == (0, 2)
    assert "Oslo" in ended.out and "Oslo" not in ended.sent


def test_stdin_is_for_the_questions(rides):
    assert codeagent("chat", "-", replies=["1"]).code == 2


@windows_lacks("a pseudo-terminal")
def test_at_a_keyboard_ctrl_c_stops_only_the_question(rides):
    keyboard, terminal = os.openpty()
    replies = ["result = x = 1", "x = 2\nprint('started', flush=True)\nwhile True: pass", "result = x * 100"]
    with coding_server(*replies) as server, start(server, "chat", rides, stdin=terminal) as process:
        os.write(keyboard, b"First\nSlow\n")
        assert "started\n" in process.stdout
        process.send_signal(signal.SIGINT)
        os.write(keyboard, b"Third\n\x04")
        out, err = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0 and "Stopped" in err and "Answer:\n100\n" in out


@windows_lacks("a pseudo-terminal")
def test_lines_can_be_edited_and_are_recalled_by_the_next_chat(rides):
    def typed(keys):
        keyboard, terminal = os.openpty()
        with coding_server("len(df)") as server:
            process = subprocess.Popen(
                [*COMMAND, "chat", rides],
                stdin=terminal,
                stdout=terminal,
                env=os.environ | server.env | {"TERM": "xterm"},
            )
            for each in (keys, b"\x04"):
                shown = b""
                while not shown.endswith(b"\n> "):
                    shown = re.sub(rb"\x1b\[[?\d;]*[a-z]", b"", shown + os.read(keyboard, 4096))
                os.write(keyboard, each)
            assert process.wait() == 0
        os.close(keyboard)
        os.close(terminal)
        return str(server.requests[0].body)

    assert "How many rides?" in typed(b"many rides?\x01How \r")
    assert "How many rides? Today." in typed(b"\x1b[A Today.\r")
    assert stat.S_IMODE(Path("state/codeagent/chat_history").stat().st_mode) == 0o600


def test_pipes_carry_any_letters_both_ways(rides):
    with coding_server("result = '東京'") as server, start(server, "chat", rides, stdin=subprocess.PIPE) as process:
        assert process.communicate("\ufeffŁódź?\n")[0].endswith("Answer:\n東京\n")
        assert " Łódź?" in str(server.requests[0].body)


def test_a_chat_is_resumed_by_another_process_with_its_variables(rides):
    with coding_server(f"print('counting')\n{OSLO}") as server:
        process = start(server, "chat", rides, "--session", "s.json", "--private", stdin=subprocess.PIPE)
        assert "Answer:\n2\n" in process.communicate("How many in Oslo?\n")[0]
        assert server.url not in Path("s.json").read_text()
    ended = codeagent("chat", "--session", "s.json", replies=["result = oslo.price.sum()"], stdin="Their total?\n")
    assert (ended.code, len(ended.requests)) == (0, 1) and "Answer:\n9.5\n" in ended.out
    assert "How many in Oslo?" in ended.sent and "Lima" not in ended.sent and "counting" not in ended.out
    assert len(json.loads(Path("s.json").read_text())["exchanges"]) == 2


def test_changed_data_is_said_and_costs_nothing_until_it_is_accepted(rides):
    codeagent("chat", rides, replies=[OSLO], stdin="/save s.json\nHow many in Oslo?\n")
    before = Path("s.json").read_bytes()
    Path(rides).write_text(Path(rides).read_text().replace(",8", ",80"))
    resume = ("chat", "--session", "s.json")
    ended = codeagent(*resume, replies=["1"], stdin="Total?\n")
    assert (ended.code, ended.requests, Path("s.json").read_bytes()) == (2, [], before)
    assert "data in df has changed" in ended.err and "--accept-changes" in ended.err
    ended = codeagent(
        *resume, "--accept-changes", replies=["result = df.price.max(), 'oslo' in dir()"], stdin="Most?\n"
    )
    assert "[80.0, false]" in ended.out and "data in df has changed" in ended.err
    assert "data in df has changed" in ended.sent and "was undone" in ended.sent


def test_it_is_saved_as_a_script_a_report_and_a_notebook_that_runs(rides, tmp_path):
    first = f"import random\ndraw = random.random()\nprint(draw)\n{OSLO}"
    replies = [first, "raise NoAnswer('No tips.')", "oslo.plot()\nresult = oslo.price.sum()"]
    asked = codeagent("chat", rides, "--session", "s.json", replies=replies, stdin="![Oslo](x)?\nTips?\nTotal?\n")
    saves = "/save a.py\n/save a.html\n/save 'my books/a.ipynb'\n"
    ended = codeagent("chat", "--session", "s.json", replies=["1"], stdin=saves)
    assert (ended.code, ended.requests, ended.out.count("Saved ")) == (0, [], 3), ended.err

    Path("april.csv").write_text("day,city,price\n01/04/2026,Oslo,10\n02/04/2026,Lima,20\n")
    assert json.loads(codeagent("rerun", "a.py", "april.csv", "--json").out) == 10
    page = Path("a.html").read_text()
    assert re.findall(">(.*)</h1>", page) == ["![Oslo](x)?", "Tips?", "Total?"]
    assert ">9.5</p>" in page and page.count("<img") == 1 and page.count("Data: rides.csv") == 1

    notebook = nbformat.read("my books/a.ipynb", 4)
    nbformat.validate(notebook)
    own_folders = dict.fromkeys(["IPYTHONDIR", "JUPYTER_RUNTIME_DIR"], str(tmp_path))
    NotebookClient(notebook, startup_timeout=100).execute(env=os.environ | own_folders, cwd=tmp_path / "my books")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [each.data["text/plain"] for each in outputs if "execution_count" in each] == ["2", "np.float64(9.5)"]
    assert outputs[0].text in asked.out


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("/save a.py", "No question"),
        ("/save a.html", "No question"),
        ("/save a.doc", "none of these"),
        ("/sav a.py", "none of these"),
        ("Q\n/save a.py", "typed in"),
        ("/save taken.json", "never overwritten"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_the_chat_goes_on(rides, lines, complaint):
    Path("taken.json").write_text("{}")
    ended = codeagent("chat", rides, replies=["result = 7"], stdin=f"{lines}\nLast?\n")
    assert complaint in ended.err and ended.out.endswith("Answer:\n7\n") and "/sav" not in ended.sent
    assert (list(Path().glob("a.*")), Path("taken.json").read_text()) == ([], "{}")


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_script_must_give_the_rows_that_were_not_shown_too(rides, is_resumed):
    replies = ["import random\nprint(random.random())", "result = [len(df)] * 300 + [random.random()]"]
    chat = "chat", rides, "--session", "s.json"
    ended = codeagent(*chat, replies=replies, stdin="Draw?\n" + "/save a.py\n" * (not is_resumed))
    if is_resumed:
        codeagent(*chat, replies=["1"], stdin="/save a.py\n")
    assert repr(json.loads(codeagent("rerun", "a.py", "--json").out)[-1]) in ended.out


def test_a_question_back_is_the_reply_and_outlasts_the_process(rides):
    asking = Say("```python\nraise NeedsClarification('Which city?')\n```")
    ended = codeagent("chat", rides, "--session", "s.json", replies=[asking], stdin="Total there?\n")
    assert (ended.code, "Error" in ended.err) == (0, False) and ended.out.endswith("there?\nWhich city?\n")
    replies = [Say("Oslo it is, the capital."), OSLO]
    ended = codeagent("chat", "--session", "s.json", replies=replies, stdin="Oslo\nGo on\n/save a.html\n")
    said = [each["content"] for each in ended.requests[-1].body["messages"][1:5]]
    assert said == ["Total there?", "Which city?", "Oslo", "Oslo it is, the capital."]
    assert ended.out.startswith("Which city?") and "<p>Oslo it is, the capital.</p>" in Path("a.html").read_text()


@pytest.mark.parametrize("source", ["folder", "large", "database"])
def test_any_source_is_resumed_and_saved(rides, monkeypatch, source):
    given, code = rides, "rows = db.sql('SELECT price FROM rides')"
    if source == "folder":
        Path("months").mkdir()
        given, code = "months", "rows = df[['price']]"
        for month in ("a", "b"):
            Path(f"months/{month}.csv").write_text(f"city,price\n{month},6\n")
    elif source == "large":
        monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)
    else:
        with closing(sqlite3.connect("shop.db")) as connection:
            connection.executescript("CREATE TABLE rides (price REAL); INSERT INTO rides VALUES (5), (7)")
        given = "sqlite:///shop.db"
    codeagent("chat", given, "--session", "s.json", replies=[f"{code}\nresult = len(rows)"], stdin="Rows?\n")
    lines, total = "Sum?\n/save a.py\n/save a.ipynb\n", "result = rows.price.sum() * 1.0"
    ended = codeagent("chat", "--session", "s.json", "--samples", "3", replies=[total], stdin=lines)
    assert (ended.code, "Note" in ended.err) == (0, False) and "Answer:\n12.0\n" in ended.out
    codeagent("chat", "--session", "s.json", replies=["1"], stdin="/save a.html\n")
    assert "3 of 3" in Path("a.html").read_text()
    assert codeagent("rerun", "a.py", "--json").out == "12.0\n"
    cells = [cell.source for cell in nbformat.read("a.ipynb", 4).cells if cell.cell_type == "code"]
    assert subprocess.check_output([sys.executable, "-c", "\n".join([*cells, "print(result)"])], text=True) == "12.0\n"


def test_another_file_is_no_session(rides):
    before = Path(rides).read_text()
    ended = codeagent("chat", "--session", rides, replies=["1"], stdin="Q\n")
    assert (ended.code, Path(rides).read_text()) == (2, before) and "no saved conversation" in ended.err
