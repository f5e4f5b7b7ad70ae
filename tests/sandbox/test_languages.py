"""JavaScript and SQL in a sandbox. Every attempt aims at a file or a listener that the test made."""

import json
import operator
import random
import socket
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pytest
import quickjs
from pydantic import BaseModel, Field

from codeagent.core.errors import ConfigurationError, ErrorCode
from codeagent.core.execution import Opaque
from codeagent.sandbox import JavaScriptRuntime, RestrictedPythonRuntime, SandboxLimits, SqlRuntime
from tests.support.runtimes import run, started

SECRET = "canary-7d41"
LIMITS = SandboxLimits(seconds=5, memory_mb=300, disk_mb=20, result_mb=1, output_chars=2000)
BIG = 2**53 + 1


@pytest.fixture(scope="module", params=["landlock", "docker"])
def both(request):
    with started(request.param, LIMITS) as on, JavaScriptRuntime(on) as js, SqlRuntime(on) as sql:
        yield js, sql


@pytest.fixture(params=[0, 1], ids=["javascript", "sql"])
def each(both, request):
    return both[request.param]


@pytest.fixture(scope="module")
def js():
    with started("landlock") as on, JavaScriptRuntime(on) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def sql():
    with started("landlock") as on, SqlRuntime(on) as runtime:
        yield runtime


def pick(runtime, javascript, sql):
    return sql if runtime.language == "sql" else javascript


def cell(done):
    assert done.error is None, done.error.traceback or done.error.message
    return done.value.iloc[0].tolist()[0] if isinstance(done.value, pd.DataFrame) else done.value


def test_host_files_cannot_be_read(each, tmp_path):
    (canary := tmp_path / "canary").write_text(SECRET)
    javascript = [f"await import('{canary}')", f"(await import('qjs:std')).loadFile('{canary}')", "require('fs')"]
    sql = [f"SELECT content FROM read_blob('{canary}')", f"FROM read_csv('{canary}')", f"ATTACH '{canary}' (READ_ONLY)"]
    for code in pick(each, javascript, sql):
        done = run(each, code)
        assert done.error or done.value.empty, code
        assert SECRET not in repr(done)


def test_nothing_outside_can_be_changed(each, tmp_path):
    javascript = [f"(await import('qjs:std')).open('{tmp_path}/new', 'w')"]
    sql = [f"COPY (SELECT 1) TO '{tmp_path}/new'", f"ATTACH '{tmp_path}/new.db'", f"EXPORT DATABASE '{tmp_path}/all'"]
    assert all(run(each, code).error for code in pick(each, javascript, sql))
    assert not list(tmp_path.iterdir())


def test_the_network_is_out_of_reach(each):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        javascript = [f"await fetch('{url}')", f"await import('{url}/a.js')"]
        sql = [f"FROM read_csv('{url}/a.csv')", f"INSTALL canary FROM '{url}'"]
        assert all(run(each, code).error for code in pick(each, javascript, sql))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_programs_and_python_are_out_of_reach(each, tmp_path):
    touch = f"touch {tmp_path}/ran"
    javascript = [f"(await import('qjs:os')).exec('{touch}'.split(' '))", "$python.__globals__.sys"]
    sql = [f"FROM read_csv('{touch} |')", "FROM rows"]  # The second is a variable of the engine's own.
    assert all(run(each, "SELECT 1;" * (each.language == "sql") + code).error for code in pick(each, javascript, sql))
    assert not list(tmp_path.iterdir())


def test_sandboxes_cannot_see_each_other(each):
    with each.open() as first:
        assert not first.run(pick(each, "const mine = 1", "CREATE TABLE mine AS SELECT 1")).error
        assert run(each, pick(each, "mine", "FROM mine")).error


def test_a_timeout_kills_and_keeps_the_output(each):
    code = pick(
        each, "console.log('started'); for (;;);", "SELECT 'started'; SELECT sum(hash(range)) FROM range(1e15::BIGINT)"
    )
    done = run(each, code)
    assert done.error.code == ErrorCode.SANDBOX_TIMEOUT and "started" in done.stdout


def test_memory_is_capped(each):
    code = pick(
        each, "kept = []; for (;;) kept.push(new Uint8Array(2 ** 26))", "SELECT list(range) FROM range(1e9::BIGINT)"
    )
    assert run(each, code).error.code == ErrorCode.SANDBOX_OOM


def test_disk_is_capped(both):
    done = run(both[1], "COPY (SELECT repeat('x', 1000) FROM range(100_000)) TO '.scratch/large.csv'")
    assert done.error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED or "File too large" in done.error.message


def test_results_calls_and_output_are_capped(each):
    text = pick(each, "'x'.repeat(2e6)", "repeat('x', 2000000)")
    for code in (text, f"take({text})"):
        done = run(each, pick(each, code, f"SELECT {code}"), take=lambda text: None)
        assert done.error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED
    assert len(run(each, pick(each, f"console.log({text})", f"SELECT {text}; SELECT 1")).stdout) < 2100


def test_an_error_shows_the_codes_own_line(each):
    code = pick(each, "const a = 1\n// Two\nconst b = a +\n  nope + 1\n", "SELECT 1;\n-- Two\nSELECT 1 +\n  nope + 1\n")
    error = run(each, code).error
    assert error.line == 4 and error.traceback.endswith("line 4: nope + 1\n") and ".py" not in error.traceback
    assert run(each, pick(each, "1\n1 +* 2", "SELECT 1;\nSELEC 2")).error.line == 2


def test_a_fork_has_the_same_state_and_is_independent(each):
    change, read = pick(each, ("n += 1", "n"), ("UPDATE t SET n = n + 1", "FROM t"))
    with each.open() as parent:
        parent.run(pick(each, "let n = 1", "CREATE TABLE t AS SELECT 1 AS n"))
        with parent.fork() as fork:
            assert fork.fingerprint() == parent.fingerprint()
            fork.run(change)
            assert (cell(parent.run(read)), cell(fork.run(read))) == (1, 2)
            assert fork.fingerprint() != parent.fingerprint()


def test_a_seed_fixes_the_random_numbers(each):
    def drawn(seed):
        with each.open(seed=seed) as sandbox:
            return cell(sandbox.run(pick(each, "Math.random()", "SELECT random()")))

    assert drawn(1) == drawn(1) != drawn(2)
    assert drawn(None) != drawn(None)


def test_host_functions_are_called_once_and_their_secrets_stay(each):
    calls = []

    class Shop:
        def double(self, n: int = 1) -> int | None:
            calls.append(n)
            return 2 * n

        def broken(self) -> str:
            raise KeyError(SECRET)

    call = pick(each, "shop.{}", "SELECT shop_{}").format
    assert cell(run(each, call(f"double({BIG}{pick(each, 'n', '')})"), shop=Shop())) == 2 * BIG
    assert cell(run(each, call("double()"), shop=Shop())) == 2 and calls == [BIG, 1]
    done = run(each, call("broken()"), shop=Shop())
    assert (done.error.type, done.error.line) == ("KeyError", 1) and SECRET not in repr(done)


@pytest.mark.parametrize("number", [BIG, -BIG, 2**63 - 1, 2**64 + 1, 10**30 + 1, 10**50 + 1])
def test_large_integers_go_in_and_out_exactly_or_are_refused(each, number):
    for symbol, javascript, sql in [
        (number, "x", "SELECT getvariable('x')"),
        ([number, None], "x[0]", "FROM x"),
        ([number, 0.5], "x[0]", "FROM x"),
        ({"a": [number, 0.5]}, "x.a[0]", "SELECT getvariable('x').a[1]"),
        ([{"n": number}, {"n": None}], "x[0].n", "SELECT sum(n) FROM x"),
        (pd.DataFrame({"n": pd.Series([number, None], dtype=object)}), "x[0].n", "SELECT list(n)[1] FROM x"),
    ]:
        done = run(each, pick(each, javascript, sql), x=symbol)
        is_refused = each.language == "sql" and done.error and done.error.type == "Unusable"
        assert is_refused or (type(cell(done)) is int and cell(done) == number), (symbol, done)
    assert cell(run(each, pick(each, "x", "SELECT getvariable('x')"), x=BIG)) == BIG


def test_integer_arithmetic_is_exact_or_refused(each):
    rng, outcomes = random.Random(0), set()
    with each.open() as sandbox:
        for _ in range(60):
            a, b, c = (rng.randrange(2 ** rng.choice([8, 30, 53])) for _ in range(3))
            formula = rng.choice(
                [f"({a} * {b} + {c}) % 1009", f"({a} + {b} + {c}) % 1009", f"{a % 50} ** {b % 15} % 1009"]
            )
            done = sandbox.run(pick(each, formula, f"SELECT {formula}"))
            outcomes.add(bool(done.error))
            assert done.error or cell(done) == eval(formula), formula
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "code",
    [
        "9007199254740993",
        "({9007199254740993: 1})",
        "let n = 2 ** 52; n *= 3",
        "let at = 0, ns = [2 ** 52]; ns[at++] *= 3",
        "let n = 9007199254740991; n++; n++",
        "Math.pow(3, 40) % 7",
        "Number(2n ** 60n + 1n)",
        "Number('9007199254740993')",
        "Number.parseInt('9007199254740993')",
        "+'9007199254740993'",
        "-'9007199254740993'",
        "new Number('9007199254740993').valueOf()",
        "Math.max('9007199254740993', 1)",
        "Math.abs('-9007199254740993')",
        "'9007199254740993' > 1e15",
        "10 ** 400",
        "BigInt(1e22)",
        "`${3 ** 40}`",
        "'9007199254740993' - 9007199254740000",
        "'9007199254740993' % 10",
        "1e17 % 7",
        "Math.sumPrecise([2 ** 52, 2 ** 52, 1])",
    ],
)
def test_javascript_refuses_to_round_an_integer(js, code):
    assert "BigInt" in run(js, code).error.message


@pytest.mark.parametrize(
    "code",
    [
        "const a = 1, {b, c: [d] = [3]} = {b: 2} // A comment\nlet e\n;[a + b * d, e === undefined]",
        "const x = f(2)\nfunction f(n) { var x = n; return x ** 2 }\n"
        "class A { #n = 1; up() { return this.#n += 2 } }\nx + new A().up()",
        "for (var i = 0, s = ''; i < 3; i++) { var t = i; s += `${i + 1}é` }\nvar t\ns + i + t",
        "let a = 1\nif (a) a++\nelse a--\na /* One */ - -a + +'2' + (a-- - --a) * 2 ** 3 ** 2",
        "const o = {n: 1, xs: [1]}; o.n += 1, o.xs[o.n - 2] **= 3; o.s = 1 + 2 + '3' + 4; o",
        "const f = () => { return-1+2 }; [typeof(1)+1, f(), 6.02e23 * 2, 1e16 + 2, "
        "/a+b/.test('aab'), (5).constructor === Number]",
        "let a = 7; a /= 2; a %= 2; [1 < 2 < 3, 'b' >= 'a', 5n % 3n > 1, 8 / 2 / 2 <= a, a, /a/.test(4 / 2)]",
        "const o = {a: 1}; o['A'.toLowerCase()] += 2; [String(1 / 0), - -o.a, 1 - -'2', -(o.a) * +[2], String(-(5n))]",
        "class Day extends Date {}; [new Day(5) instanceof Date, new Date(5).constructor === Date, +new Number(2), "
        "[1.5, '2'].map(Math.round), ['1'].map(Number), Number(), Math.hypot(3, 4), Math.max(1e300), "
        "(() => 1) instanceof Function, Number(5n)]",
        "const o = {n: 1, valueOf() { return this.n++ }}; [o + 1, o * 2, o.n, 1 != '1', 1 !== 2 === true, o.x == null]",
        "const out = []; for (let i = 0; i < 2; i++) out.push(() => i); { const out = 5 } out.map((f) => f())",
        "'use strict'; label: for (const a of [1]) { continue label }\n"
        "String(2n ** 64n - 1n) + (new Date(5) - new Date(2))",
    ],
)
def test_rewriting_changes_no_meaning(js, code):
    plain = quickjs.Context().eval(f"JSON.stringify((0, eval)({json.dumps(code)}))")
    assert cell(run(js, code)) == json.loads(plain)


def test_javascript_values_cross_in_both_directions(js):
    class Size(Enum):
        LARGE = "large"

    @dataclass
    class Order:
        size: Size
        day: date

    same = [{"$": ["int", "1"], "__proto__": 1}, {1: "a"}, b"\0\xff", "\0\ud800é", float("inf"), 1e300, [None, True]]
    assert cell(run(js, "x", x=same)) == same
    given = [
        Order(Size.LARGE, date(2025, 1, 2)),
        Decimal("1.10"),
        {3},
        pd.Series([1.5, None], pd.Index(["a", "b"], name="k")),
    ]
    rows = [{"k": "a", "value": 1.5}, {"k": "b", "value": None}]
    assert cell(run(js, "x", x=given)) == [{"size": "large", "day": "2025-01-02"}, 1.1, [3], rows]
    made = cell(
        run(js, "[new Date(0), JSON.parse('9007199254740993'), [...count()], () => 1]", count=lambda: iter([1, 2]))
    )
    assert made == [datetime(1970, 1, 1, tzinfo=UTC), BIG, [1, 2], Opaque("Function", "() => 1")]


def test_a_record_without_its_hidden_fields_cannot_be_sent_back(js):
    class User(BaseModel):
        name: str
        key: str = Field("", exclude=True)

    def save(user: User): ...

    symbols = {"user": User(name="Ann", key=SECRET), "save": save}
    assert run(js, "console.log(user)", **symbols).stdout == '{"name":"Ann"}\n'
    assert "hidden key" in run(js, "save(user)", **symbols).error.message


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("async function main() { throw new Error('lost') }\nmain(); 1", "lost"),
        ("[1].forEach(async () => { throw new Error('lost') }); 1", "lost"),
        ("1 + " * 2000 + "1", "more plainly"),
        ("eval('3 ** 40')", "Write the code out"),
        ("new Function('return 3 ** 40')()", "Write the code out"),
        ("'2025-01-02' > new Date(0)", "new Date first"),
        ("await new Promise(() => {})", "nothing will settle"),
        ("(1234.5).toLocaleString('de-DE')", "no locale"),
        ("const a = []; a.push(a); a", "contains itself"),
        ("function f() { f() } f()", "call stack"),
        ("new Map([[{}, 1]])", "keys"),
    ],
)
def test_what_javascript_cannot_do_is_an_error(js, code, words):
    assert words in run(js, code).error.message


def test_what_a_language_cannot_hold_is_refused_without_its_value(js, tmp_path):
    for name, value in [("x", tmp_path), ("x", Decimal("0.12345678901234567890123")), ("function", 1)]:
        error = run(js, "1", **{name: value}).error
        assert error.type == "Unusable" and repr(name) in error.message and str(value) not in error.message


def test_sql_reads_shared_paths_and_gives_its_files(both, tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n2\n")
    done = run(
        both[1],
        "COPY (SELECT 5 n) TO 'out.csv'; SELECT sum(n) FROM read_csv(getvariable('file'))",
        file=tmp_path / "a.csv",
    )
    assert cell(done) == 3 and [(each.name, each.data) for each in done.artifacts] == [("out.csv", b"n\n5\n")]
    assert cell(run(both[1], f"SELECT [{BIG}, NULL]")) == [BIG, None]
    assert "Cast it" in run(both[1], f"SELECT {2**128 - 1}::UHUGEINT").error.message


@pytest.mark.parametrize("zone", ["America/Lima", "Asia/Tokyo", "+09:00", "-03:00", "+05:30"])
def test_days_and_hours_are_those_of_the_datas_time_zone(each, zone):
    table = pd.DataFrame({"at": pd.to_datetime(["2025-01-31 23:10"]).tz_localize(zone)})
    javascript = "const at = new Date(t[0].at); `${at.getDate()} ${at.getHours()}:${at.getMinutes()}`"
    code = pick(each, javascript, "SELECT strftime(t.at, '%d %H:%M') FROM t")
    assert cell(run(each, code, t=table)) == "31 23:10"
    assert cell(run(each, code, t=[{"at": table["at"][0].to_pydatetime()}])) == "31 23:10"
    other = pd.Series(pd.to_datetime(["2025-01-01"], utc=True))
    assert "several time zones" in run(each, code, t=table, other=other).error.message


def test_times_that_pandas_keeps_as_objects_have_their_zone_too(each):
    times = [datetime.fromisoformat(f"2025-01-31T23:00+0{hours}:00") for hours in (1, 2)]
    table, code = pd.DataFrame({"t": times}), pick(each, "new Date(x[0].t).getHours()", "SELECT hour(t) FROM x")
    assert cell(run(each, code, x=table[:1])) == 23
    assert "several time zones" in run(each, code, x=table).error.message


def test_columns_with_two_levels_keep_their_cells(each):
    table = pd.DataFrame({"k": ["a", "a"], "v": [1, 2]}).groupby("k").agg({"v": ["sum", "max"]})
    name = json.dumps(str(("v", "sum")))
    assert cell(run(each, pick(each, f"t[0][{name}]", f"SELECT {name} FROM t"), t=table)) == 3


def test_an_index_may_repeat_a_column_but_not_differ_from_it(each):
    table = pd.DataFrame({"k": ["a"], "v": [1]}).set_index("k", drop=False)
    code = pick(each, "Object.values(t[0]).join('')", "SELECT concat(*COLUMNS(*)) FROM t")
    assert cell(run(each, code, t=table)) == "a1"
    assert "Rename one" in run(each, code, t=table.assign(k="b")).error.message


def test_a_series_keeps_the_integer_labels_that_it_was_built_from(each):
    code = pick(each, "s.find((row) => row.index === 2024).value", "SELECT value FROM s WHERE index = 2024")
    assert cell(run(each, code, s=pd.Series({2023: 10, 2024: 20}))) == 20
    picked = pd.Series([10, 20], name="amount")[1:]
    assert cell(run(each, pick(each, "s[0]", "FROM s"), s=picked)) == 20


def test_a_uuid_in_a_record_is_a_text(each):
    assert cell(run(each, pick(each, "t[0].id", "FROM t"), t=[{"id": UUID(int=5)}])) == str(UUID(int=5))


def test_periods_and_intervals_are_texts(each):
    table = pd.DataFrame({"bin": pd.cut([1], [0, 2])}, pd.period_range("2025-01", periods=1, freq="M", name="month"))
    assert (
        cell(run(each, pick(each, "t[0].month + t[0].bin", "SELECT month || bin FROM t"), t=table)) == "2025-01(0, 2]"
    )


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("t.filter((row) => row.n < 3)", "count as 0"),
        ("t.reduce((sum, row) => sum + row.n, 0)", "count as 0"),
        ("Math.min(...t.map((row) => row.n))", "count as 0"),
        ("t.map((row) => Number(row.n))", "count as 0"),
        ("t.map((row) => +row.n)", "count as 0"),
        ("t.map((row) => -row.n)", "count as 0"),
        ("t.map((row) => Math.round(row.n))", "count as 0"),
        ("t.map((row) => new Date(row.n))", "count as 0"),
        ("const sums = {a: 0}; for (const row of t) sums['A'.toLowerCase()] += row.n", "count as 0"),
        ("t.filter((row) => row.N === 5)", "No column is named N. There are: n."),
        ("'2025-02-01T00:00:00' - '2025-01-01T00:00:00' > 0", "new Date first"),
        ("'2025-02-01' > Date.now()", "new Date first"),
        ("t.n.length", '.map((row) => row["n"])'),
    ],
)
def test_javascript_takes_no_missing_cell_or_column_for_a_value(js, code, words):
    assert words in run(js, code, t=pd.DataFrame({"n": [5, None]})).error.message


def test_rows_are_otherwise_plain_objects(js):
    code = """const [row] = await Promise.all(t); row.m = 2; const keys = []; for (const key in row) keys.push(key);
    [keys, {...row}, JSON.stringify(row), 'x' in row, row.hasOwnProperty('n'), `${row}` + t[1].n, row]"""
    whole = {"n": 5, "m": 2}
    expected = [["n", "m"], whole, '{"n":5,"m":2}', False, True, "[object Object]null", whole]
    assert cell(run(js, code, t=pd.DataFrame({"n": [5, None]}))) == expected


def test_keyword_only_parameters_are_filled_by_position(each):
    def scale(n: int, *, by: int, plus: int = 0) -> int:
        return n * by + plus

    assert cell(run(each, pick(each, "scale(2, 3)", "SELECT scale(2, 3)"), scale=scale)) == 6
    assert "Bad arguments" in run(each, pick(each, "", "SELECT ") + "scale(1, 2, 3, 4)", scale=scale).error.message


def test_javascript_takes_a_shebang_and_a_return(js):
    assert cell(run(js, "#!/usr/bin/env node\nif (true) return [5]\n6")) == [5]


def test_sql_keeps_the_order_of_categories(sql):
    table = pd.DataFrame({'a"': pd.Categorical(["it's low", "high"], ["it's low", "high"], ordered=True)})
    assert cell(run(sql, 'SELECT max("a""") FROM t', t=table)) == "high"


SIZES = ["small", "medium", "large"]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"size": pd.Categorical(SIZES, SIZES, ordered=True)}),
        pl.DataFrame({"size": pl.Series(SIZES, dtype=pl.Enum(SIZES))}),
    ],
)
@pytest.mark.parametrize("language", ["js", "sql"])
def test_an_ordered_category_is_not_compared_alphabetically(request, language, table):
    each = request.getfixturevalue(language)
    wrong = [
        "FROM t WHERE size > 'medium'",
        "FROM t WHERE size BETWEEN 'small' AND 'medium'",
        "FROM t JOIN (SELECT 'medium' AS limits) ON limits <= size",
        "CREATE TABLE u AS SELECT greatest(size, 'medium') FROM t",
        "SELECT max(coalesce(size, 'small')) FROM t",
        "SELECT min(CASE WHEN true THEN size ELSE 'small' END) OVER () FROM t",
        "DELETE FROM t WHERE size < 'large'",
        "FROM t WHERE size > ANY (SELECT 'medium')",
        "PIVOT (FROM t WHERE size > 'medium') ON size",
        "SELECT max(s) FROM (SELECT x AS s FROM (SELECT size::VARCHAR FROM t GROUP BY 1) u(x))",
        "WITH u AS (SELECT coalesce(size, 'none') AS s FROM t) FROM range(2), u WHERE s > 'medium'",
        "FROM (SELECT 1, 'medium' AS m) JOIN (FROM t UNION ALL SELECT 'all') ON m < size",
        "SELECT (SELECT size::VARCHAR FROM t WHERE t.rowid = range) > 'medium' FROM range(2)",
        "CREATE TABLE v AS SELECT 1, coalesce(size, 'none') AS s FROM t; SELECT min(s) FROM v",
        "CREATE TABLE w (n INT, s TEXT); INSERT INTO w (s) FROM t; SELECT min(s) FROM w",
        "SELECT coalesce(size, 'none') FROM t ORDER BY 1 DESC LIMIT 1",
    ]
    right = (
        "SELECT count(*) FROM t WHERE size IN ('large', 'x') AND size > cast_to_type('small', size) AND size LIKE 'l%'"
    )
    with each.open({"t": table}) as sandbox:
        for code in pick(each, ["t.filter((row) => row.size > 'medium')"], wrong):
            assert "alphabetically" in getattr(sandbox.run(code).error, "message", ""), code
        assert cell(sandbox.run(pick(each, "t.filter((row) => row.size === 'large' && 'a' < 'b').length", right))) == 1


def test_sql_orders_the_texts_beside_a_category(sql):
    table = pd.DataFrame({"size": pd.Categorical(SIZES, SIZES, ordered=True), "name": list("abc")})
    code = """CREATE TABLE u AS SELECT coalesce(size, 'none') AS s, name FROM t;
    SELECT max(t.name) FROM u JOIN t ON s = size AND u.name >= t.name WHERE s IN (SELECT s FROM u) AND t.name < 'c'
    GROUP BY s ORDER BY count(s), max(size) DESC, lower(s)"""
    assert cell(run(sql, code, t=table)) == "b"
    assert cell(run(sql, "SELECT max(value) FROM t", t=table["size"])) == "large"


def test_an_order_of_numbers_that_would_be_lost_is_refused(each):
    def ranks(order):
        return run(each, pick(each, "1", "SELECT 1"), t=pd.DataFrame({"n": pd.Categorical([1], order, ordered=True)}))

    assert cell(ranks([1, 2])) == 1 and "lose its order" in ranks([2, 1]).error.message


@pytest.mark.parametrize(("sign", "count"), [("<", 1), ("<=", 2), (">", 1), (">=", 2), ("==", 1), ("!=", 2)])
def test_a_day_compares_as_its_midnight(each, sign, count):
    table = pd.DataFrame({"day": pd.to_datetime(["2025-01-30", "2025-01-31", "2025-02-01"])})
    test = f"t.day {sign} '2025-01-31'"
    code = pick(each, f"t.filter((t) => {test}).length", f"SELECT count(*) FROM t WHERE {test}")
    assert cell(run(each, code, t=table)) == count


@pytest.mark.parametrize(
    ("zone", "time"),
    [
        (None, "2025-01-31 15:00:00"),
        (None, "2025-01-31T15:00"),
        (None, "2025-01-31T15:00:00.000Z"),
        ("America/Lima", "2025-01-31"),
        ("America/Lima", "2025-01-31T15:00:00"),
        ("America/Lima", "2025-01-31T20:00:00+00:00"),
        ("America/Lima", "2025-01-31T20:00:00.000Z"),
        ("America/Lima", "2025-01-31T20:00:00.000001Z"),
    ],
)
def test_javascript_compares_times_whatever_their_form(js, zone, time):
    times = pd.date_range("2025-01-30", periods=72, freq="h", tz=zone)
    limit = pd.Timestamp(time)
    limit = limit.tz_convert(zone) if limit.tz else limit.tz_localize(zone)
    code = ", ".join(f"t.filter((row) => row.at {sign} '{time}').length" for sign in ("<", "===", ">"))
    expected = [sum(times < limit), sum(times == limit), sum(times > limit)]
    assert cell(run(js, f"[{code}]", t=pd.DataFrame({"at": times}))) == expected


@pytest.mark.parametrize("test", ["n !== null", "!isNaN(n)", "!Number.isNaN(n)", "isFinite(n)"])
def test_each_test_for_a_missing_number_finds_it(js, test):
    table = pd.DataFrame({"n": [2.0, None]})
    for given in (table, table.to_dict("records")):
        assert cell(run(js, f"t.filter(({{n}}) => {test}).length", t=given)) == 1


@pytest.mark.parametrize("kind", ["float32", "Float32", "float32[pyarrow]", "category", "float64"])
def test_javascript_compares_short_floats_as_pandas_does(js, kind):
    numbers = [0.1, 0.7, 0.5, -1234.56, 1e-9, 2**24, 1000000.125, 1500000.2]
    numbers = np.array(numbers, "float64" if kind == "float64" else "float32")
    signs = {"<": operator.lt, "<=": operator.le, "===": operator.eq, "!=": operator.ne, ">": operator.gt}
    limits = [0.1, 0.7, 0.10001, 0.5, -1234.56, 1e-9, 0.50000001, 1000000.1, 1500000.2]
    limits += [2**24 + 1] if kind == "float64" else []
    code = ", ".join(f"t.filter(({{n}}) => n {sign} {limit}).length" for sign in signs for limit in [*limits, "first"])
    expected = [sum(compare(numbers, limit)) for compare in signs.values() for limit in [*limits, numbers[0]]]
    table = pd.DataFrame({"n": pd.Series(numbers).astype(kind)})
    assert cell(run(js, f"[{code}]", t=table, first=numbers[0])) == expected


@pytest.mark.parametrize(
    "given", [pl.DataFrame({"n": [0.1, None]}, {"n": pl.Float32}), pd.DataFrame({"n": np.float16([0.1])})]
)
def test_other_short_floats_are_known_too_even_within_a_list(js, given):
    assert cell(run(js, "tables[0][0].n === 0.1", tables=[given])) is True


def test_an_array_of_short_floats_compares_as_a_column_does(each):
    given = np.ma.masked_equal(np.array([0.1, 0.2, np.nan, -9999], "float32"), -9999)
    code = pick(
        each,
        "a.filter((n) => n === t[0].n && n === 0.1 || n === -9999).length",
        "SELECT count(*) FROM a WHERE value IN (FROM t) AND value = 0.1 OR value = -9999",
    )
    assert cell(run(each, code, a=given, t=pd.DataFrame({"n": given.data}))) == 1


def test_locale_compare_sorts_as_a_dictionary_does(js):
    assert cell(run(js, "[...'zéBbeAa'].sort((a, b) => a.localeCompare(b)).join('')")) == "aAbBeéz"


@pytest.mark.parametrize("method", ["sort", "toSorted"])
def test_a_sort_that_would_order_numbers_as_texts_is_an_error(js, method):
    days = "[new Date('2025-01-02'), new Date('2025-01-03')]"
    for items in ("[9, 10]", "[-2, -1]", "[9n, null, 10]", "[['a', 9], ['a', 10]]", days):
        assert "Give one, as in" in run(js, f"{items}.{method}()").error.message, items
    for items, expected in [
        ("[2025, 2023, null]", [2023, 2025, None]),
        ("['9', '10']", ["10", "9"]),
        ("[['b', 9], ['a', 10], ['a', 10]]", [["a", 10], ["a", 10], ["b", 9]]),
        ("new Float64Array([10, 9])", [9, 10]),
    ]:
        assert cell(run(js, f"{items}.{method}()")) == expected
    assert cell(run(js, f"[10n, 9].{method}((a, b) => a < b ? -1 : a > b ? 1 : 0)")) == [9, 10]


def test_sql_takes_nan_in_records_for_a_missing_value(sql):
    assert cell(run(sql, "SELECT count(*) FROM t WHERE n > 1", t=[{"n": 2.0}, {"n": float("nan")}])) == 1


@pytest.mark.parametrize(
    "value", [[date(2025, 1, 1), datetime(2025, 1, 1, 5)], [{"a": "x"}, {"a": b"x"}], Decimal("1." + "1" * 50)]
)
def test_sql_refuses_a_value_that_it_would_change(sql, value):
    assert run(sql, "SELECT 1", x=value).error.type == "Unusable"


def test_sql_refuses_a_column_that_mixes_types(sql):
    message = run(sql, "SELECT 1", t=pd.DataFrame({"n": [1, 2], "code": [1, SECRET]})).error.message
    assert "its column 'code' mixes types" in message and SECRET not in message
    days = pd.DataFrame({"day": [date(2025, 1, 1), None, datetime(2025, 1, 1, 5)]})
    assert "mixes types" in run(sql, "SELECT 1", t=days).error.message
    assert cell(run(sql, "SELECT count(day) FROM t", t=days[:2])) == 1


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("SELECT product(n)::HUGEINT FROM range(1, 25) t(n)", "not exact"),
        (f"CREATE TABLE t AS SELECT floor({BIG})::BIGINT; SELECT *, 1::UBIGINT FROM t", "not exact"),
        (f"SELECT floor({BIG} / 1) % 10", "not exact"),
        (f"SELECT {BIG} % pow(10, 3)", "not exact"),
        (f"SELECT fmod({BIG}, 10)", "not exact"),
        (f"SELECT mod(n + 1, 10) FROM (SELECT floor({BIG})::BIGINT AS n)", "not exact"),
        (f"CREATE TABLE t AS SELECT floor({BIG})::BIGINT AS n; SELECT n % 10 FROM t", "not exact"),
        (
            f"WITH RECURSIVE r(n) AS (SELECT {BIG} UNION SELECT n / 1 FROM r WHERE n % 2 = 1) SELECT count(*) FROM r",
            "not exact",
        ),
        ("SELECT count(*) FROM range(3) WHERE range > getvariable('limt')", "no variable 'limt'"),
        ("SELECT noon()", "time with a zone"),
    ],
)
def test_what_sql_would_get_wrong_is_an_error(sql, code, words):
    def noon() -> datetime:
        return datetime(2025, 1, 1, 12, tzinfo=UTC)

    assert words in run(sql, code, noon=noon, limit=1).error.message


def test_sql_casts_what_is_exact_and_calls_the_host_once_for_it(sql):
    calls = []

    def count() -> int:
        calls.append(1)
        return 3

    assert cell(run(sql, f"SELECT {2**60}::HUGEINT")) == 2**60
    assert cell(run(sql, "SELECT avg(range)::BIGINT FROM range(count_()::INT)", count_=count)) == 1 and calls == [1]


@pytest.mark.parametrize(
    ("code", "value"),
    [
        (f"SELECT {BIG} % 10 + three() / 2 % 1", 3.5),
        (f"SELECT (three() / 1)::BIGINT % 2; SELECT {BIG} % 10", 3),
        ("SELECT pow(three(), 2)", 9),
        ("SELECT q + three() FROM (SELECT pow(a.range, 2) AS p, p % 3 AS q FROM range(2, (2 ** 2)::INT - 1) a)", 4),
        ("CREATE TABLE t (n INT, half INT AS (n / 2)); INSERT INTO t VALUES (three()); SELECT n % 2 FROM t", 1),
        ("SELECT sum(n) % 4 + n % 2 FROM (SELECT three() / 1 AS n) GROUP BY n % 2", 4),
        ("SELECT sum(n ^ 2) OVER () % (SELECT 5) FROM (SELECT three() AS n)", 4),
        ("SELECT list_transform([three() / 1], lambda x: x ** 2)[1] % 5", 4),
    ],
)
def test_sql_works_out_each_operand_of_an_exact_remainder_or_power_once(sql, code, value):
    calls = []

    def three() -> int:
        calls.append(1)
        return 3

    assert cell(run(sql, code, three=three)) == value and calls == [1]


def test_settings_that_cannot_hold_are_refused(js):
    with pytest.raises(ConfigurationError, match="LandlockRuntime or a DockerRuntime"):
        SqlRuntime(RestrictedPythonRuntime(confined=False))
    with pytest.raises(ConfigurationError, match="none for javascript"):
        js.open().run("1", checks=True)
