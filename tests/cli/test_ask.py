import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pandas as pd
import pytest

from codeagent import InputError
from codeagent.analysis.analyst import ask
from codeagent.data import ReadWarning
from tests.support.cli import codeagent, coding_server, start
from tests.support.code import writes
from tests.support.model_server import Stall, Status
from tests.support.windows import press_ctrl_c, windows_lacks

MEAN = "result = df.price.mean()"
BY_CITY = "result = df.groupby('city').price.sum()"


def test_code_output_and_answer_come_in_order(rides):
    ended = codeagent("ask", "Mean?", rides, replies=["df.prize", f"print(len(df), end='')\n{MEAN}"])
    assert ended.code == 0
    assert ended.out.startswith("Code:\ndf.prize\n\nAttributeError")
    assert ended.out.endswith(f"{MEAN}\n\nOutput:\n3\n\nAnswer:\n4.0\n")
    assert "tokens" in ended.err


def test_an_error_with_no_code_above_it_is_said_to_be_the_models(rides):
    ended = codeagent("ask", "Mean?", rides, replies=["df.prize", "result = (1", MEAN])
    assert (
        ended.out.count("The model's reply")
        == ended.out.count("\nThe model's reply could not be run. SyntaxError")
        == 1
    )


@pytest.mark.parametrize(
    ("code", "options", "expected"),
    [
        (MEAN, [], 4.0),
        ("result = df.price.max()", [], 8.0),
        ("print('Oslo is dearest')\nresult = None", [], "Oslo is dearest"),
        (MEAN, ["--type", "int"], 4),
        ("result = df.day.max()", ["--type", "date"], "2026-03-31"),
        (BY_CITY, ["--type", "dict[str, float]"], {"Lima": 2.5, "Oslo": 9.5}),
        (BY_CITY, ["--type", "table"], [{"city": "Lima", "price": 2.5}, {"city": "Oslo", "price": 9.5}]),
        ("result = df.city.unique()", ["--type", "list[str] | None"], ["Oslo", "Lima"]),
    ],
)
def test_json_is_the_answer_alone(rides, code, options, expected):
    ended = codeagent("ask", "Q", rides, "--json", *options, replies=[code])
    assert (ended.code, json.loads(ended.out)) == (0, expected)
    assert code in ended.err


@pytest.mark.parametrize("schema", ["top.json", "top.yaml", "top_types:Top", "top_types.py:Top"])
def test_a_schema_is_enforced(rides, schema):
    shape = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    for name in ("top.json", "top.yaml"):
        Path(name).write_text(json.dumps(shape))
    Path("top_types.py").write_text("import pydantic\nclass Top(pydantic.BaseModel):\n    city: str\n")
    replies = ["result = {'town': 1}", "result = {'city': df.city[0]}"]
    assert json.loads(codeagent("ask", "Q", rides, "--json", "--schema", schema, replies=replies).out) == {
        "city": "Oslo"
    }


def test_out_holds_the_same_json_as_stdout(rides):
    ended = codeagent(
        "ask", "Q", rides, "--json", "--out", "a.json", replies=["result = df.groupby('city').price.sum()"]
    )
    assert json.loads(ended.out) == json.loads(Path("a.json").read_text()) == {"Lima": 2.5, "Oslo": 9.5}


def test_a_table_prints_as_a_table(rides):
    ended = codeagent("ask", "Q", rides, replies=["result = df.assign(price=[1234567.5, None, 3])"])
    assert ended.out.partition("Answer:\n")[2].splitlines() == [
        "day         city      price",
        "----------  ----  ---------",
        "2026-03-31  Oslo  1234567.5",
        "2026-03-02  Lima",
        "2026-03-03  Oslo        3.0",
    ]


def test_figures_and_the_answer_are_saved_beside_what_exists(rides):
    Path("codeagent-output").mkdir()
    Path("codeagent-output/note.txt").write_text("mine")
    code = f"df.price.plot()\nopen('note.txt', 'w').write('new')\n{BY_CITY}"
    ended = codeagent("ask", "Q", rides, "--out", "totals.csv", replies=[code])
    saved = [Path(line.removeprefix("Saved ")) for line in ended.out.splitlines() if line.startswith("Saved ")]
    assert sorted(path.suffix for path in saved if path.exists()) == [".csv", ".png", ".txt"]
    assert Path("codeagent-output/note.txt").read_text() == "mine"
    assert Path("totals.csv").read_text() == "city,price\nLima,2.5\nOslo,9.5\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent.csv"], "absent.csv"),
        (["rides.csv", "--out", "rides.csv"], "never overwritten"),
        (["rides.csv", "--save", "rides.csv"], "never overwritten"),
        (["rides.csv", "--out", "a.doc"], ".xlsx"),
        (["rides.csv", "--type", "open('x', 'w')"], "not a known type"),
        (["rides.csv", "--type", "int[str]"], "not a known type"),
        (["rides.csv", "--type", "int", "--schema", "a:B"], "Leave one out"),
        (["rides.csv", "--schema", "absent.json"], "neither"),
        (["rides.csv", "--schema", "rides.csv"], "cannot be read"),
        (["rides.csv", "--schema", "json:Absent"], "Cannot load"),
        (["rides.csv", "--decimal", ";"], "decimal"),
        (["rides.csv", "--timeout", "0"], "positive"),
        (["rides.csv", "--runtime", "none"], "landlock"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_paid(rides, arguments, complaint):
    ended = codeagent("ask", "Q", *arguments, replies=[MEAN])
    assert (ended.code, ended.out, ended.requests) == (2, "", [])
    assert complaint in ended.err


@pytest.mark.parametrize(
    ("replies", "code", "complaint"),
    [
        (["1 / 0"], 1, "ZeroDivisionError"),
        (["raise NoAnswer('no tips here')"], 1, "no tips here"),
        ([Status(401)], 3, "Error: "),
        ([], 2, "No model was chosen"),
    ],
)
def test_no_answer_is_no_success(rides, replies, code, complaint):
    ended = codeagent("ask", "Q", rides, "--json", replies=replies)
    assert (ended.code, ended.out) == (code, "")
    assert complaint in ended.err


def test_an_empty_question_is_refused(rides):
    ended = codeagent("ask", " ", rides, replies=[MEAN])
    assert (ended.code, ended.requests) == (2, [])


def test_an_ambiguous_file_names_the_option_that_settles_it(rides):
    Path("a.csv").write_text("day,n\n03/04/2025,1\n")
    assert "--date-order" in codeagent("ask", "Q", "a.csv", replies=[MEAN]).err
    assert (
        codeagent("ask", "Q", "a.csv", "--date-order", "dmy", "--json", replies=["result = df.day[0].month"]).out
        == "4\n"
    )


def test_a_folder_a_database_and_stdin_together(rides):
    Path("data").mkdir()
    with pd.ExcelWriter("data/book.xlsx") as book:
        for sheet in ("Q1", "Q2"):
            pd.DataFrame({"n": [1]}).to_excel(book, sheet_name=sheet, index=False)
    with closing(sqlite3.connect("shop.db")) as database:
        pd.DataFrame({"n": [10]}).to_sql("orders", database, index=False)
    code = "result = book_q1.n[0] + book_q2.n[0] + shop.n[0] + stdin.n[0]"
    assert codeagent("ask", "Q", "data", "shop.db", "-", "--json", replies=[code], stdin="n\n100\n").out == "112\n"


def test_show_prompt_needs_no_model_and_is_what_is_sent(rides):
    shown = codeagent("ask", "Mean?", rides, "--type", "float", "--show-prompt")
    (request,) = codeagent("ask", "Mean?", rides, "--type", "float", replies=[MEAN]).requests
    turns = [f"{turn['role'].capitalize()}:\n{turn['content']}\n\n" for turn in request.body["messages"]]
    assert (shown.code, shown.out) == (0, "".join(turns))


MARKED = "Title MARKa\n\nname,amount,kind\nMARKb,7771.5,MARKc\nMARKd,7772.5,MARKc\nMARKe,7773.5,MARKc\n"
TELLING = [
    "print(df)\ndf.amount.sum()",
    "print(df.name[0])\nint(df.name[1])",
    "raise type(df.name[0], (Exception,), {})(df.amount[0])",
    "df[df.name[0]]",
    "result = df.name[0]",
    "result = {df.name[0]: df.amount[0]}",
    "result = df.amount.max()",
]


@pytest.mark.parametrize("is_large", [False, True])
def test_in_private_no_cell_reaches_the_model(rides, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)
    Path("a.csv").write_text(MARKED)
    replies = ['df = db.sql("FROM a")\n' * is_large + code for code in TELLING]
    public, private = (
        codeagent("ask", "Q", "a.csv", "--type", "float", *flags, replies=replies) for flags in ([], ["--private"])
    )
    assert "MARK" in public.sent and "777" in public.sent
    assert len(private.requests) == len(TELLING) and private.out.endswith("7773.5\n")
    assert "MARK" not in private.sent and "777" not in private.sent


HOSTILE = r"'\x1b]0;title\x07\x9b2J\r[link=x][/nothing]\u202e'"
HOSTILE_REPLIES = [
    f"# \x1b]0;title\x07\nprint({HOSTILE})\nraise ValueError({HOSTILE})",
    f"open('a' + {HOSTILE}[:11], 'w').close()\nresult = pd.DataFrame({{{HOSTILE}: [{HOSTILE}]}})",
]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_untrusted_text_stays_text_in_a_pipe(rides, options):
    ended = codeagent("ask", "Q", rides, *options, replies=HOSTILE_REPLIES)
    assert ended.code == 0 and "[link=x][/nothing]" in ended.out
    assert not set(ended.out + ended.err) & set("\x1b\x07\x9b\r\u202e")


@windows_lacks("a pseudo-terminal")
def test_untrusted_text_stays_text_in_a_terminal(rides, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with coding_server(*HOSTILE_REPLIES) as server, start(server, "ask", "Q", rides, stdout=terminal) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(screen, "rb", buffering=0) as stream:
            while chunk := stream.read(4096):
                shown += chunk
    text = shown.decode()
    assert process.returncode == 0 and "\x1b[" in text and "[link=x][/nothing]" in text
    assert "\x1b]" not in text and not set(text) & set("\x07\x9b\u202e")


def test_piped_data_needs_no_dash(rides):
    with coding_server(MEAN) as server, start(server, "ask", "Q", "--json", stdin=subprocess.PIPE) as process:
        assert process.communicate(Path(rides).read_text())[0] == "4.0\n"


@pytest.mark.parametrize("reply", [Stall(), "print('started', flush=True)\nwhile True: pass"], ids=["model", "code"])
def test_ctrl_c_ends_it_quietly(rides, reply):
    with coding_server(reply) as server, start(server, "ask", "Q", rides) as process:
        server.wait_for_requests()
        assert isinstance(reply, Stall) or "started\n" in process.stdout
        press_ctrl_c(process)
        assert (process.communicate()[1].strip(), process.returncode) == ("", 130)


def test_a_closed_pipe_is_quiet(rides):
    with coding_server(MEAN) as server, start(server, "ask", "Q", rides) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "codeagent", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "rerun" in ended.stdout and "typer" in imported
    assert not imported & {"pydantic", "pandas", "rich", "httpx2", "sqlalchemy", "asyncio"}


def test_the_python_twin(rides):
    Path(rides).write_text("Exported today\n\n" + Path(rides).read_text())
    with pytest.warns(ReadWarning):
        assert ask("Mean?", rides, model=writes(MEAN), output_type=float).value == 4.0


@pytest.mark.parametrize("address", ["postgresql://ann:hunter2@127.0.0.1/shop", "host=127.0.0.1 password=hunter2"])
def test_an_address_in_place_of_the_question_reaches_no_model_and_no_message(rides, address):
    ended = codeagent("ask", address, rides, "--show-prompt")
    assert ended.code == 2 and "question comes before the files" in ended.err
    assert "hunter2" not in ended.out + ended.err
    with pytest.raises(InputError, match="question comes before"):
        ask(address, rides, model=writes(MEAN))
    assert ask("Mean fare where password = ''", rides, model=writes(MEAN)).value == 4.0


def test_a_file_in_place_of_the_question_is_pointed_out(rides):
    ended = codeagent("ask", rides, "How many rides?")
    assert ended.code == 2 and "question comes before the files" in ended.err
