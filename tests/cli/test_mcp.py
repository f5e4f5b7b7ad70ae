"""`codeagent mcp` as a process, called by the SDK's client."""

import asyncio
import base64
import os
import sqlite3
import sys
from contextlib import asynccontextmanager, closing

import mcp
import psutil
import pytest

from codeagent.cli import main
from tests.support.cli import OUT_OF_REACH
from tests.support.runtimes import has_ended, wait_until
from tests.support.windows import windows_lacks


@asynccontextmanager
async def connected(*arguments):
    """Gives the client, and a function that runs code."""
    words = ["-m", "codeagent", "mcp", *map(str, arguments)]
    command = mcp.StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ))
    async with mcp.Client(command) as client:
        yield client, lambda code: client.call_tool("run_python", {"code": code})


def texts(result):
    return [each.text for each in result.content if each.type == "text"]


def test_a_session_with_data_plots_and_errors(tmp_path):
    (sales := tmp_path / "sales.csv").write_text("city;total\nOslo;3\nRome;4\n")
    (canary := tmp_path / "canary.txt").write_text("private")

    async def session():
        async with connected(sales) as (client, run):
            [tool] = (await client.list_tools()).tools
            assert "df" in tool.description
            assert "total" in tool.description

            assert texts(await run("n = int(df.total.sum())\nprint('summed')\nn")) == ["summed\n", "7"]
            failed = await run("print('before')\n1 / 0")
            assert failed.is_error
            assert "ZeroDivisionError" in texts(failed)[1]
            assert OUT_OF_REACH in texts(await run(f"open({canary.as_posix()!r}).read()"))[0]
            assert texts(await run("print('\\ud800')\nn"))[1] == "7"
            assert sorted(texts(each)[0] for each in await asyncio.gather(run("n + 1"), run("n + 2"))) == ["8", "9"]

            drawn = await run("df.plot.bar(x='city')\ndf.to_csv('out.csv', index=False)")
            files = {each.type: each for each in drawn.content}
            assert base64.b64decode(files["image"].data).startswith(b"\x89PNG")
            assert files["resource"].resource.text == "city,total\nOslo,3\nRome,4\n"
            [latin] = (await run("_ = open('a.txt', 'wb').write(bytes([233]))")).content
            assert base64.b64decode(latin.resource.blob) == bytes([233])
            assert "Not sent" in texts(await run("open('big.bin', 'wb').write(bytes(5_000_000))"))[-1]

    asyncio.run(session())


@windows_lacks("a view of the sandbox's process")
def test_a_cancel_kills_the_code_and_keeps_the_data(tmp_path):
    (sales := tmp_path / "sales.csv").write_text("city;total\nOslo;3\nRome;4\n")

    async def session():
        async with connected(sales) as (_, run):
            await run("n = 1")
            worker = psutil.Process(int(texts(await run("import os\nos.getpid()"))[0]))
            spinning = asyncio.create_task(run("open('started', 'w').close()\nwhile True: pass"))
            await asyncio.to_thread(wait_until, lambda: os.path.exists(f"/proc/{worker.pid}/cwd/started"))
            spinning.cancel()
            await asyncio.to_thread(wait_until, lambda: has_ended(worker.pid))
            value, note = texts(await run("len(df), 'n' in globals()"))
            assert (value, "cancelled" in note) == ("(2, False)", True)
            return int(*texts(await run("import os\nos.getpid()")))

    last_worker = asyncio.run(session())
    wait_until(lambda: has_ended(last_worker))


def test_it_recovers_from_a_timeout():
    async def session():
        async with connected("--timeout", "3") as (_, run):
            await run("kept = 1")
            late = await run("import time\nprint('begun', flush=True)\ntime.sleep(100)")
            assert late.is_error
            output, error, note = texts(late)
            assert (output, "3 s" in error, "Variables from earlier calls are gone" in note) == ("begun\n", True, True)
            assert texts(await run("len(pd.Series([1, 2])), 'kept' in globals()")) == ["(2, False)"]

    asyncio.run(session())


@pytest.mark.parametrize(("file", "said"), [("-", "Standard input"), ("absent.csv", "absent.csv")])
def test_bad_files_stop_it_at_the_start(file, said, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["mcp", file])
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert said in printed.err


def test_a_large_file_a_database_and_a_document_are_there_as_described(tmp_path):
    (sales := tmp_path / "sales.csv").write_text("city,total\n" + f"{'Oslo' * 100},3\n" * 170_000)
    (notes := tmp_path / "notes.md").write_text("Totals are in kroner.")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (5)")

    async def session():
        async with connected(sales, notes, f"sqlite:///{tmp_path}/shop.db", "--memory", 500) as (client, run):
            [tool] = (await client.list_tools()).tools
            assert all(text in tool.description for text in ("sales.sql(", "shop.sql(", "notes_path", "in kroner"))
            assert texts(await run("int(sales.sql('SELECT sum(total) FROM sales').iloc[0, 0])")) == ["510000"]
            assert texts(await run("print(notes_path.read_text()[:6])\nint(shop.sql('SELECT n FROM t').n[0])")) == [
                "Totals\n",
                "5",
            ]

    asyncio.run(session())
