import pytest

from codeagent import CodeAgent, Program
from codeagent.databases import Database
from tests.support.code import writes
from tests.support.shops import KINDS, empty_shop

TABLES = """
    CREATE TABLE sales (sale_id INTEGER, shop_id INTEGER, state VARCHAR(20), amount DECIMAL(12, 2), tip REAL);
    CREATE TABLE shops (id INTEGER, town TEXT);
    CREATE TABLE other (amount INTEGER);
    INSERT INTO sales VALUES (1, 1, 'paid', 10, 1), (2, 2, 'paid', 30.5, 1),
        (3, 3, 'open', 20, 1), (4, 4, 'paid', 0, 1);
    INSERT INTO shops VALUES (1, 'Å''s'), (2, 'Å''s'), (3, 'B'), (4, 'B')
"""
QUERY = """SELECT SUM(s.amount) FROM sales s JOIN shops AS p ON s.shop_id = p.id
WHERE s.state = 'paid' AND p.town IN ('Å''s')"""


@pytest.fixture(params=KINDS)
def sales(request, tmp_path):
    shop = empty_shop(request.param, request, tmp_path)
    shop.run(TABLES)
    return shop


def test_a_databases_contents_are_compared(sales):
    model = writes(f"result = db.sql({QUERY!r}).iloc[0, 0]")
    script = CodeAgent(model, symbols={"db": Database(sales.url)}, output_type=float).answer("Paid?").program.script
    program = Program.from_script(script)

    sales.run("INSERT INTO sales VALUES (5, 1, 'paid', 25, NULL);\nUPDATE sales SET tip = NULL;\nDROP TABLE other")
    result = program.run(db=Database(sales.url))
    assert (result.value, result.warnings) == (65.5, ())

    sales.run("UPDATE sales SET amount = amount * 100, state = 'settled';\nUPDATE shops SET id = 1, town = ''")
    assert program.run(db=Database(sales.url)).error.message.split("\n") == [
        "The column 'state' of sales no longer holds 'paid', which the script names.",
        "The column 'amount' of sales has changed its scale: its numbers are about 100 times larger.",
        "The column 'town' of shops is now 100% empty, and was 0% empty.",
        "The key 'id' of shops was unique, and is now duplicated in 3 rows (3 rows copied whole).",
    ]
    sales.run("ALTER TABLE sales DROP COLUMN amount")
    assert "no column 'sales.amount'" in program.run(db=Database(sales.url)).error.message


def test_a_resumed_chat_keeps_its_rows_and_says_that_the_database_has_changed(sales, tmp_path):
    def talk(code):
        return CodeAgent(writes(code), symbols={"db": Database(sales.url)}).conversation()

    with talk("rows = db.sql('SELECT * FROM sales ORDER BY 1')\nresult = len(rows)") as chat:
        chat.ask("Rows?")
        path = chat.save(tmp_path / "chat.json")
    assert (sales.password or "no password") not in path.read_text()
    with talk("1") as chat:
        assert chat.resume(path) == []
    sales.run("DELETE FROM sales WHERE sale_id = 1")
    with talk("len(rows)") as chat:
        assert "db now gives other rows" in chat.resume(path)[0] and chat.ask("Still?").value == 4
