"""A database through each way of asking. The server's password is the canary, and must turn up nowhere."""

import asyncio
import logging
import subprocess
import sys
from decimal import Decimal

import pytest
import sqlalchemy as sa
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from codeagent import Analyst, CodeAgent, Database, ModelError
from codeagent.databases import errors
from codeagent.sandbox import default_runtime
from codeagent.sandbox.symbols import Symbols, host_functions
from codeagent.store import Store
from codeagent.tracing import OpenTelemetry
from tests.cli.test_mcp import connected, texts
from tests.support.cli import codeagent
from tests.support.code import everything_sent, told, writes
from tests.support.shops import SERVERS, new_shop

TOTAL = "result = float(db.sql('SELECT sum(amount) FROM orders').iloc[0, 0])"
MISSPELT = "result = db.sql('SELECT amuont FROM orders')"


def answer(ended):
    assert ended.code == 0, ended.err
    return float(ended.out.rpartition("Answer:")[2].split()[0])


def test_the_sandbox_gets_three_methods_and_nothing_else_of_the_database(shops, runtime):
    shop = shops("postgresql")
    with runtime.open({"db": Database(shop.url)}) as sandbox:
        assert sandbox.run("db.origin").error.message.endswith("it offers: sql, tables, columns")
        assert "amount" in sandbox.run("db.columns('orders')").value
        assert "unexpected keyword" in sandbox.run("db.sql('SELECT 1', context=1)").error.message


def test_no_byte_that_a_sandbox_is_sent_holds_the_password(shops, monkeypatch):
    shop = shops("postgresql")
    monkeypatch.setenv("SHOP_URL", shop.url)
    symbols = {"db": Database("$SHOP_URL")}
    assert shop.password.encode() not in Symbols.of(symbols, lambda path: path).data
    with default_runtime().open(symbols) as sandbox:
        assert shop.password not in sandbox.run("import os, sys\nrepr([os.environ, sys.argv, db, globals()])").value


def test_a_run_is_stored_traced_and_resumed_without_the_password(shops, driver, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    shop, provider, exporter = shops("postgresql"), TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    first = writes(MISSPELT, "rows = db.sql('SELECT amount FROM orders')\nprint(len(rows))", ModelError("Down."))
    second = writes("result = rows.amount.sum()")
    with Store(tmp_path / "runs.db") as store:
        options = {"store": store, "tracing": OpenTelemetry(tracer_provider=provider, content=True)}
        options |= {"output_type": Decimal}
        assert not driver.run(Analyst(shop.url, model=first, **options), "Total?", run_id="r").success
        assert driver.call(Analyst(shop.url, model=second, **options), "resume", "r").unwrap().value == Decimal(
            "195.34"
        )
    assert "Euros, net of tax" in everything_sent(first)
    assert 'Perhaps you meant to reference the column "orders.amount"' in told(first, 1)
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir()).decode("latin-1")
    traced = "".join(span.to_json() for span in exporter.get_finished_spans())
    assert "amuont" in stored
    assert "amuont" in traced
    assert shop.password not in stored + traced + caplog.text + everything_sent(first) + everything_sent(second)


def test_no_method_counts_as_a_side_effect(shops):
    functions = host_functions({"db": Database(shops("sqlite").url)})
    assert [tool.side_effects for tool in functions.values()] == [False] * 3


def test_a_code_agent_is_told_the_tables(shops):
    model = writes(TOTAL)
    assert CodeAgent(model=model, symbols={"db": Database(shops("mysql").url)}).answer("Total?").value == 195.34
    assert "Euros, net of tax" in everything_sent(model)


def test_an_analyst_takes_an_engine(shops):
    engine = sa.create_engine(shops("postgresql").url)
    assert Analyst(engine, model=writes(TOTAL), output_type=float).answer("Total?").value == 195.34


@pytest.mark.parametrize("kind", ["postgresql", "duckdb"])
def test_a_private_model_is_told_no_value_even_by_an_error(shops, kind):
    cast = "result = db.sql('SELECT CAST(name AS INTEGER) FROM customers')"
    arguments = "ask", "Total?", shops(kind).url
    assert "Zelda" in codeagent(*arguments, replies=[cast, TOTAL]).sent
    ended = codeagent(*arguments, "--private", replies=[cast, "print(db.sql('TABLE customers'))", TOTAL])
    assert answer(ended) == 195.34
    assert errors.BAD_VALUE in ended.sent
    assert [each for each in ("Zelda", "Euros", "about 4") if each in ended.sent] == []


@pytest.mark.parametrize("kind", ["postgresql", "duckdb"])
def test_an_answer_is_saved_and_run_again(shops, kind, request, tmp_path):
    shop, script, report = shops(kind), tmp_path / "total.py", tmp_path / "report.html"
    asked = codeagent("ask", "Total?", shop.url, "--save", script, "--report", report, replies=[MISSPELT, TOTAL])
    assert answer(asked) == pytest.approx(195.34)
    assert errors.NO_COLUMN in asked.sent
    assert Database(shop.url).origin in script.read_text()

    other = new_shop(shop.kind, request, tmp_path)
    other.run("UPDATE orders SET amount = 50;\nALTER TABLE canary RENAME COLUMN n TO m")
    again = codeagent("rerun", script, other.url)
    assert answer(again) == 200
    other.run("DROP VIEW large_orders;\nALTER TABLE orders RENAME COLUMN amount TO net")
    changed = codeagent("rerun", script, other.url)
    assert changed.code
    assert "amount" in changed.err
    bare = codeagent("rerun", script)
    assert bool(bare.code) == ("holds no password" in bare.err) == (shop.kind in SERVERS)
    shown = [text for ended in (asked, again, changed, bare) for text in (ended.out, ended.err, ended.sent)]
    assert not shop.password or shop.password not in "".join([*shown, script.read_text(), report.read_text()])


def test_a_script_reads_its_variable_again(shops, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_URL", shops("mysql").url)
    script = tmp_path / "total.py"
    assert codeagent("ask", "Total?", "env:SHOP_URL", "--save", script, replies=[TOTAL]).code == 0
    assert "127.0.0.1" not in script.read_text()
    assert answer(codeagent("rerun", script)) == 195.34
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout.strip() == "195.34"
    monkeypatch.delenv("SHOP_URL")
    assert "SHOP_URL is not set" in codeagent("rerun", script).err


def test_a_chat_keeps_its_frames(shops):
    shop = shops("mysql")
    replies = ["rows = db.sql('SELECT * FROM orders')\nresult = len(rows)", "result = rows.amount.dropna().max()"]
    ended = codeagent("chat", shop.url, replies=replies, stdin="How many?\nThe largest?\n")
    assert ended.code == 0, ended.err
    assert "100.10" in ended.out
    assert shop.password not in ended.out + ended.err + ended.sent


def test_an_mcp_client_queries_the_database(shops):
    shop = shops("postgresql")

    async def session():
        async with connected(shop.url) as (client, run):
            listed = str(await client.list_tools())
            assert "Euros, net of tax" in listed
            assert shop.password not in listed
            assert texts(await run(f"{TOTAL}\nresult")) == ["195.34"]
            assert errors.NOT_READ_ONLY in texts(await run("db.sql('DELETE FROM canary')"))[0]

    asyncio.run(session())
