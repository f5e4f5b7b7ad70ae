import subprocess
from pathlib import Path

import pytest

from tests.support.cli import COMMAND, OUT_OF_REACH, codeagent

pytestmark = pytest.mark.usefixtures("rides")


def execute(code, *arguments):
    Path("script.py").write_text(code)
    return codeagent("exec", "script.py", *arguments)


@pytest.mark.parametrize("runtime", [[], ["--runtime", "restricted"]])
def test_a_script_reads_its_files_and_saves_new_ones(rides, runtime):
    code = "import sys\nprint(sys.argv[0], open(sys.argv[1]).read(3), files[0].name)\nopen('n.txt', 'w').write('new')"
    Path("codeagent-output").mkdir()
    Path("codeagent-output/n.txt").write_text("old")
    ended = execute(code, rides, *runtime)
    assert (ended.code, ended.out) == (0, "script.py day rides.csv\n")
    assert {path.name: path.read_text() for path in Path("codeagent-output").iterdir()} == {
        "n.txt": "old",
        "n-2.txt": "new",
    }
    assert "n-2.txt" in ended.err


def test_input_files_are_read_only_and_others_are_closed(rides):
    assert "PermissionError" in execute("files[0].write_text('')", rides).err
    assert OUT_OF_REACH in execute("open(files[0].with_name('script.py'))", rides).err
    assert Path(rides).read_text().startswith("day")


@pytest.mark.parametrize(
    ("code", "options", "status", "said"),
    [
        ("exit()", [], 0, ""),
        ("import sys; sys.exit(7)", [], 7, ""),
        ("exit('3')", [], 1, "3\n"),
        ("exit(256)", [], 1, ""),
        ("exit('No luck')", [], 1, "No luck\n"),
        ("x = 1\n1 / 0", [], 1, 'File "script.py", line 2'),
        ("exit(__file__)", [], 1, "script.py"),
        ("open('rides.csv')", ["rides.csv"], 1, "take them from sys.argv"),
        ("1 +", [], 1, "SyntaxError"),
        ("while True: pass", ["--timeout", "0.5"], 1, "within 0.5 seconds"),
        ("bytearray(2**28)", ["--memory", "64"], 1, "64 MB"),
        ("open('f', 'wb').write(bytes(2**22))", ["--disk", "1"], 1, "Error: "),
        ("import subprocess", ["--runtime", "restricted"], 1, "cannot be imported here"),
        ("1", ["missing.csv"], 2, "missing.csv does not exist"),
        ("1", ["--timeout", "0"], 2, "positive"),
    ],
)
def test_the_exit_code_says_how_it_went(code, options, status, said):
    ended = execute(code, *options)
    assert (ended.code, ended.out) == (status, "") and said in ended.err


def test_a_script_comes_from_a_file_in_its_declared_encoding_or_from_stdin():
    Path("old.py").write_bytes("# coding: latin-1\nprint('é')".encode("latin-1"))
    assert codeagent("exec", "old.py").out == "é\n"
    assert codeagent("exec", "-", stdin="\ufeffprint('\\x1b[2J')").out == "\\x1b[2J\n"
    assert codeagent("exec", "absent.py").code == 2


def test_long_output_is_whole_or_the_command_fails(monkeypatch):
    assert len(execute("print('x' * 10**6)").out) == 10**6 + 1
    monkeypatch.setattr("codeagent.cli.sandbox.MOST_OUTPUT", 100)
    ended = execute("print('x' * 100)")
    assert (ended.code, len(ended.out)) == (1, 100) and "was cut" in ended.err


def test_line_ends_survive_being_sent_in_pieces():
    assert set(execute("print('1\\r\\n' * 100_000)").out) == {"1", "\n"}


def test_output_comes_while_the_script_runs():
    Path("script.py").write_text("import time\nprint('first')\ntime.sleep(999)")
    with subprocess.Popen([*COMMAND, "exec", "script.py"], stdout=subprocess.PIPE, text=True) as process:
        assert (process.stdout.readline(), process.poll()) == ("first\n", None)
        process.kill()
