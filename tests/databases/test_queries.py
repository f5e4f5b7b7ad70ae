"""Ordinary SQL passes and means what was written, and values come back as they are."""

# ruff: noqa: E501  (Each query is one line.)

import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import pytest

from codeagent import Database
from codeagent.databases import QueryError, errors
from tests.support.shops import KINDS, new_shop

EVERYWHERE = r"""
    SELECT * FROM orders ORDER BY id;
    select count(*), sum(amount), avg(amount), min(placed), max(note) from orders ; ;  -- done
    (SELECT id FROM orders) UNION ALL (SELECT id FROM customers) ORDER BY 1 -- not sqlite
    WITH spent (who, total) AS (SELECT customer_id, sum(amount) FROM orders GROUP BY 1) SELECT * FROM spent ORDER BY total
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 9), m(j) AS (SELECT 2) SELECT i * j FROM n, m
    SELECT id, rank() OVER (PARTITION BY customer_id ORDER BY amount DESC), lag(amount) OVER w FROM orders WINDOW w AS (ORDER BY id) ORDER BY id
    SELECT sum(amount) OVER (ORDER BY id ROWS BETWEEN 1 PRECEDING AND CURRENT ROW), ntile(2) OVER (ORDER BY id) FROM orders ORDER BY id
    SELECT c.user, c.id, o.id FROM customers c LEFT JOIN orders o ON (o.customer_id = c.id) ORDER BY 2, 3
    SELECT id FROM orders WHERE note LIKE '50%' OR note LIKE '%:name %s %(x)s ?' OR id % 3 = 0 ORDER BY id
    SELECT 'drop table; -- /* x */ into outfile for update pg_sleep(1) load_file(''x'') @@version' AS text
    SELECT /* delete from orders; */ id /* it's */, 'a' AS b -- update orders; isn't run{NEWLINE}FROM orders ORDER BY 1
    SELECT replace(name, 'a', 'b'), upper(name), length(name), substr(name, 2, 3), trim(name) FROM customers ORDER BY id
    SELECT name FROM customers WHERE name IN ('山田', 'Björn O''Neil') ORDER BY id
    SELECT CASE WHEN (amount > 50) THEN ('big') ELSE ('small') END, coalesce(note, '-'), nullif(id, 2) FROM orders ORDER BY id
    SELECT 7 / 2, 7 % 2, -7 / 2.0, 1e3, .5, round(2.5), abs(-3), 5 - -3, CAST(amount AS DECIMAL(10, 1)) FROM orders ORDER BY id
    SELECT id AS updated, id AS deleted_at, id AS into_stock, id AS locked, id AS system_id, id AS sleep FROM orders ORDER BY 1
    SELECT id FROM customers c WHERE NOT EXISTS (SELECT 1 FROM orders WHERE customer_id = c.id) AND (id > 0)
    SELECT customer_id, count(DISTINCT id) FROM orders GROUP BY (customer_id) HAVING (count(*) > 1)
    SELECT id FROM orders EXCEPT SELECT id FROM customers
    SELECT customer_id FROM orders ORDER BY customer_id, id LIMIT 2 OFFSET 1
    SELECT * FROM large_orders JOIN orders USING (id) ORDER BY id
    SELECT * FROM orders WHERE id < 0
"""
OWN = {
    "postgresql": r"""
        SELECT "user", user IS NOT NULL AS "a ""b""; --" FROM customers ORDER BY id
        SELECT date_trunc('month', placed), extract(dow FROM placed), to_char(placed, 'YYYY-MM HH24:MI'), age(placed, '2023-01-01') FROM orders ORDER BY id
        SELECT placed + interval '1 day', placed::timestamp AT TIME ZONE 'Asia/Tokyo', make_date(2024, 1, id), now() > placed FROM orders ORDER BY id
        SELECT details->>'size', details::jsonb ? 'tags', jsonb_array_length(details::jsonb->'tags'), details::jsonb @> '{"size": 2}', details#>>'{tags,0}' FROM orders ORDER BY id
        SELECT tag FROM orders, LATERAL json_array_elements_text(details->'tags') AS t(tag) ORDER BY 1
        SELECT * FROM json_to_recordset('[{"a": 1}]') AS (a int)
        SELECT jsonb_path_query_array(details::jsonb, '$.tags[*]'), json_build_object('id', id) FROM orders ORDER BY id
        SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY amount), count(*) FILTER (WHERE id > 1), corr(id, amount), string_agg(note, ',' ORDER BY id), array_agg(id ORDER BY id) FROM orders
        SELECT DISTINCT ON (customer_id) customer_id, id FROM orders ORDER BY customer_id, id DESC
        SELECT customer_id, grouping(customer_id), sum(amount) FROM orders GROUP BY ROLLUP (customer_id) ORDER BY 2, 1
        SELECT d::date, (ARRAY[1, 2, 3])[2:3] FROM generate_series('2024-01-01'::date, '2024-01-03', '1 day') d
        SELECT E'it\'s\n', 'back\', $$a'b; --$$, $x$ $$ $x$, U&'d\0061t', 'a'{NEWLINE}'b', B'101', 1 AS a$b
        SELECT /* a /* nested */ comment */ substring(name FROM 2 FOR 3), name ~* '^z', format('%s!', id), split_part(email, '@', 2), regexp_replace(name, '\s', '_', 'g') FROM customers ORDER BY id
        SELECT count(*), pg_typeof(sum(id))::text, bool_and(random() < 2) FROM orders TABLESAMPLE SYSTEM (100)
        SELECT table_name::text FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1
        SELECT width_bucket(amount, 0, 200, 4), to_tsvector(note) @@ to_tsquery('today'), id AS update, id AS nextval FROM orders ORDER BY id FETCH FIRST 3 ROWS ONLY
        VALUES (1, 'a'), (2, NULL)
        TABLE canary
    """,
    "mysql": r"""
        SELECT user, `user` AS `a ``b``; --`, "double ; quoted", 'it\'s', 'a' 'b', _utf8mb4'x', x'41', 0x41 FROM customers ORDER BY id
        SELECT date_format(placed, '%Y-%m %H:%i'), year(placed), last_day(placed), datediff(placed, '2024-01-01'), placed + INTERVAL (id) DAY, timestampdiff(MONTH, '2023-01-01', placed) FROM orders ORDER BY id
        SELECT str_to_date('01/02/2024', '%d/%m/%Y'), extract(YEAR_MONTH FROM placed), convert_tz(placed, '+00:00', '+09:00'), sec_to_time(90000) FROM orders ORDER BY id
        SELECT json_value(details, '$.size'), json_length(details, '$.tags'), json_unquote(json_extract(details, '$.tags[0]')) FROM orders ORDER BY id
        SELECT t.* FROM orders, JSON_TABLE(details, '$.tags[*]' COLUMNS (tag VARCHAR(9) PATH '$')) AS t ORDER BY 1
        SELECT group_concat(id ORDER BY id SEPARATOR ';'), stddev_samp(amount), if(count(*) > 1, 'y', 'n'), ifnull(max(note), '') FROM orders
        SELECT customer_id, sum(amount) FROM orders GROUP BY customer_id WITH ROLLUP
        SELECT 5--3 AS eight, 5 DIV (2) AS two # a comment; isn't it{NEWLINE}, 1 AS 2024_sales
        SELECT (insert(name, 1, 1, 'X')), truncate(1.29, 1), left(name, 2), name REGEXP ('^Z'), convert(id, CHAR(3)), substring(name FROM 2 FOR 3) FROM customers USE INDEX (PRIMARY) ORDER BY id
        SELECT @n := @n + 1 AS n FROM orders, (SELECT @n := 0) AS start
        SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY amount) OVER () FROM orders
        SELECT table_name FROM information_schema.tables WHERE table_schema = database() ORDER BY 1
    """,
    "sqlite": r"""
        SELECT user, [user], `user` FROM customers ORDER BY id
        SELECT strftime('%Y-%m %H:%M', placed), date(placed, '+1 month'), julianday(placed), printf('%05d', id) FROM orders ORDER BY id
        SELECT details->>'size', json_array_length(details, '$.tags') FROM orders ORDER BY id
        SELECT value FROM orders, json_each(details, '$.tags') ORDER BY 1
        SELECT group_concat(id, ';'), total(amount), count(*) FILTER (WHERE id > 1), iif(1, x'00ff', 0) FROM orders
        SELECT name FROM pragma_table_info('orders')
        PRAGMA table_info(orders)
    """,
    "duckdb": r"""
        FROM orders SELECT * EXCLUDE (note) REPLACE (id + 1 AS id) ORDER BY ALL
        SELECT date_trunc('month', placed), strftime(placed, '%Y-%m %H:%M'), date_diff('day', DATE '2024-01-01', placed), placed::TIMESTAMPTZ FROM orders ORDER BY id
        SELECT details->>'size', json_array_length(details, '$.tags'), {'id': id}, list_transform([1, 2], lambda x: x + id) FROM orders ORDER BY id
        SELECT id FROM orders QUALIFY row_number() OVER (PARTITION BY customer_id ORDER BY id DESC) = 1 ORDER BY 1
        SELECT median(amount), quantile_cont(id, 0.25), arg_max(id, amount), list(id ORDER BY id) FROM orders
        PIVOT orders ON customer_id USING sum(amount) GROUP BY id ORDER BY id
        SELECT unnest([1, 2]), repeat('a', 2), $$a'b; --$$, E'it\'s', 'back\', 1_000, * FROM range(2) ORDER BY ALL
        WITH query AS (SELECT 1 AS a) SELECT name.upper(), name GLOB ('Z*') FROM customers, query ORDER BY id
        DESCRIBE orders
    """,
}


def lines(text):
    return [line.strip().replace("{NEWLINE}", "\n") for line in text.strip().splitlines()]


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if type(value) is date:
        return datetime.combine(value, time())
    return None if pd.isna(value) else value


def rows_of(frame):
    return plain(list(frame.astype(object).itertuples(index=False)))


def test_ordinary_queries_give_what_the_plain_driver_gives(shop):
    queries = [each for each in lines(EVERYWHERE) + lines(OWN[shop.kind]) if not each.endswith(f"not {shop.kind}")]
    db = Database(shop.url)
    for query in queries:
        query = query.replace("; ;", ";") if shop.kind in ("sqlite", "mysql") else query
        with shop.cursor() as cursor:
            cursor.execute(query)
            names, rows = [each[0] for each in cursor.description], plain(cursor.fetchall())
        frame = db.sql(query)
        assert (list(frame.columns), rows_of(frame)) == (names, rows), query


def test_any_text_in_quotes_or_comments_stays_text(shop):
    draw = random.Random(1)
    pieces = [*"'\"`\\;#$%:?()\n é", "--", "/*", "*/", "/*!", "$$", "E'", " INTO ", "pg_sleep(1)", "FOR UPDATE", "@@"]
    texts = ["".join(draw.choices(pieces, k=draw.randint(0, 8))) for _ in range(300)]

    def item(number, text):
        literal = (text.replace("\\", "\\\\") if shop.kind == "mysql" else text).replace("'", "''")
        return f"'{literal}' /* {text.replace('*', '')} */ AS c{number} -- {text.replace(chr(10), '')}\n"

    assert rows_of(Database(shop.url).sql("SELECT " + ", ".join(item(*each) for each in enumerate(texts)))) == [texts]


def test_integers_keep_every_digit_beside_nulls_and_names_may_repeat(shop):
    frame = Database(shop.url).sql("SELECT 9007199254740993 AS n, 1 AS n UNION ALL SELECT NULL, 2 ORDER BY 2")
    assert list(frame.columns) == ["n", "n"]
    assert list(map(str, frame.dtypes)) == ["Int64", "int64"]
    assert rows_of(frame) == [[9007199254740993, 1], [None, 2]]


VALUES = [
    ("postgresql mysql duckdb", "CAST('12345678901234567890.10' AS DECIMAL(30, 2))", Decimal("12345678901234567890.10"), "object"),
    ("postgresql mysql duckdb", "DATE '9999-12-31'", datetime(9999, 12, 31), "datetime64[us]"),
    ("postgresql mysql duckdb", "TIMESTAMP '1500-01-02 03:04:05.678901'", datetime(1500, 1, 2, 3, 4, 5, 678901), "datetime64[us]"),
    ("postgresql duckdb", "TIMESTAMPTZ '2024-10-27 02:30:00+01'", datetime(2024, 10, 27, 1, 30, tzinfo=UTC), "datetime64[us, "),
    ("postgresql duckdb", "INTERVAL '2 days 1 microsecond'", timedelta(2, 0, 1), "timedelta64[us]"),
    ("postgresql duckdb", "TIME '01:02:03'", time(1, 2, 3), "object"),
    ("postgresql duckdb", "true", True, "boolean"),
    ("postgresql duckdb", "'ab'::bytea", b"ab", "object"),
    ("postgresql duckdb", f"'{'0' * 31}a'::uuid", "00000000-0000-0000-0000-00000000000a", "str"),
    ("postgresql", "int4range(1, 5)", "[1, 5)", "object"),
    ("postgresql", "'[1.5, {\"a\": null}]'::jsonb", [1.5, {"a": None}], "object"),
    ("mysql", "18446744073709551615", 2**64 - 1, "object"),
    ("duckdb", f"{2**100}::HUGEINT", 2**100, "object"),
    ("duckdb", "TIMESTAMP_NS '2024-01-01 00:00:00.123456789'", pd.Timestamp("2024-01-01 00:00:00.123456789"), "datetime64[ns]"),
    (" ".join(KINDS), "'007'", "007", "str"),
]  # fmt: skip


def test_frames_return_through_the_sandbox_with_their_values_as_they_are(shop, runtime):
    cases = [case for kinds, *case in VALUES if shop.kind in kinds]
    listed, nulls = ", ".join(case[0] for case in cases), ", NULL" * len(cases)
    query = f"SELECT 1 AS place, {listed} UNION ALL SELECT 2{nulls} ORDER BY 1"
    with runtime.open({"db": Database(shop.url), "query": query}) as sandbox:
        execution = sandbox.run("db.sql(query)")
    assert not execution.error
    frame = execution.value.iloc[:, 1:]
    assert rows_of(frame) == [[case[1] for case in cases], [None] * len(cases)]
    assert [str(dtype)[: len(case[2])] for dtype, case in zip(frame.dtypes, cases, strict=True)] == [
        case[2] for case in cases
    ]


def test_moments_are_in_the_zone_that_the_database_computes_in(shops):
    db = Database(shops("postgresql").url + "?options=-c%20TimeZone%3DEurope/Berlin")
    frame = db.sql(
        "SELECT t, extract(hour FROM t)::int FROM generate_series('2024-10-27 00:30Z'::timestamptz, '2024-10-27 02:30Z', '1 hour') t"
    )
    assert frame["t"].dt.hour.tolist() == frame["extract"].tolist() == [2, 2, 3]
    assert frame["t"].diff().dropna().tolist() == [timedelta(hours=1)] * 2
    assert "time zone Europe/Berlin" in db.describe(private=True)


@pytest.mark.parametrize("kind", ["postgresql", "duckdb"])
@pytest.mark.parametrize("moment", ["'infinity'::date", "'-infinity'::timestamp", "'infinity'::timestamptz"])
def test_an_infinite_date_is_refused(shops, kind, moment):
    with pytest.raises(QueryError, match="infinit"):
        Database(shops(kind).url).sql(f"SELECT {moment}")


def test_sqlite_takes_no_misspelled_name_for_text(shops):
    db = Database(shops("sqlite").url)
    with pytest.raises(QueryError, match="no such column: amont"):
        db.sql('SELECT /* it\'s */ sum("amont") FROM orders')
    frame = db.sql("""SELECT "a""`b", '"c"' AS [d"] FROM (SELECT 1 AS "a""`b") -- "e" """)
    assert frame.to_dict("list") == {'a"`b': [1], 'd"': ['"c"']}


def test_a_column_of_mixed_types_keeps_each_value(shops):
    frame = Database(shops("sqlite").url).sql("VALUES (1, 1, 9007199254740993), ('1', 2.5, 0.5)")
    assert rows_of(frame) == [[1, 1.0, 9007199254740993], ["1", 2.5, 0.5]]
    assert list(map(str, frame.dtypes)) == ["object", "float64", "object"]


@pytest.mark.parametrize("kind", ["postgresql", "mysql", "duckdb"])
def test_a_result_with_no_rows_keeps_its_types(shops, kind):
    frame = Database(shops(kind).url).sql("SELECT id, placed FROM orders WHERE id < 0")
    assert list(map(str, frame.dtypes)) == ["int64", "datetime64[us]"]


def test_a_bit_is_zero_or_one(request, tmp_path):
    shop = new_shop("mysql", request, tmp_path)
    shop.run("CREATE TABLE flags (paid BIT(1));\nINSERT INTO flags VALUES (1), (0)")
    assert rows_of(Database(shop.url).sql("SELECT paid, coalesce(paid, paid) FROM flags")) == [[1, 1], [0, 0]]


def test_mariadb_cuts_no_list_and_no_recursion_short(shops):
    db = Database(shops("mysql").url)
    counting = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3000) SELECT"
    assert rows_of(db.sql(f"{counting} count(*), length(group_concat(repeat('x', 999))) FROM n")) == [[3000, 2_999_999]]
    with pytest.raises(QueryError, match=errors.INCOMPLETE):
        db.sql(f"{counting} length(group_concat(repeat('x', 9999))) FROM n")


@pytest.mark.parametrize(
    ("query", "cause", "quoted"),
    [
        ("SELECT nmae FROM customers", errors.NO_COLUMN, "nmae"),
        ("SELECT 1 FROM custmers", errors.NO_TABLE, "custmers"),
        ("SELECT id FROM customers, orders", errors.AMBIGUOUS, "id"),
        ("SELECT id FROM orders WHERE GROUP", errors.BAD_SYNTAX, "GROUP"),
        ("SELECT 'open", errors.BAD_SYNTAX, "open"),
    ],
)
def test_an_error_has_a_fixed_cause_and_the_databases_words(shop, query, cause, quoted):
    with pytest.raises(QueryError) as raised:
        Database(shop.url).sql(query)
    assert raised.value.message.startswith(cause)
    assert quoted in raised.value.detail
