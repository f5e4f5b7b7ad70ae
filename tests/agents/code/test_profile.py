import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

from codeagent import CodeAgent, CodeFailed, Findings, Program
from codeagent.agents.code.measures import measured
from codeagent.agents.code.profile import content_changes, profile_of
from codeagent.agents.code.script import RECORD_MARKER
from codeagent.agents.code.wording import OLD_WORDS, without_old_words
from tests.support.code import writes

NET = """paid = orders[orders.status == 'paid'].merge(customers, on='customer_id')
paid['net'] = paid.amount * (1 - paid.discount)
result = paid.groupby('region').net.sum()"""


def month(number=1, rows=300, growth=1.0, seed=0):
    random = np.random.default_rng([seed, number])
    orders = {
        "order_id": np.arange(rows) + 1 + (number - 1) * 50_000,
        "customer_id": random.integers(1, 101, rows),
        "month": number,
        "store": random.choice([12, 14], rows),
        "status": np.resize(["paid", "open", "paid", "refunded"], rows),
        "amount": (random.lognormal(4, 1.2, rows) * growth).round(2),
        "discount": random.choice([0, 0.05, 0.15, 0.25], rows),
        "weight": random.uniform(1, 9, rows),
        "note": np.where(random.random(rows) < 0.9, None, "paid"),
    }
    customers = {"customer_id": range(1, 101), "region": ["North", "South"] * 50, "name": [*"ABCD"] * 25}
    return {"orders": pd.DataFrame(orders), "customers": pd.DataFrame(customers)}


def stops(code, old, new):
    with measured(code, old, {}, None) as before, measured(code, new, {}, None) as now:
        return "\n".join(each.text for each in content_changes(code, profile_of(code, before), now) if each.matters)


def changed(table, change):
    new = month(2)
    return new | {table: change(new[table])}


@pytest.mark.parametrize(
    ("table", "change", "cause"),
    [
        ("orders", lambda t: t.replace("paid", "Paid"), "'status' of orders no longer holds 'paid'.*it has 'Paid'"),
        ("orders", lambda t: t.replace("paid", "settled"), "no longer holds 'paid'"),
        ("orders", lambda t: t.assign(status=t.status.mask(t.index > 200, "PAID ")), "also spells 'paid' as 'PAID '"),
        ("customers", lambda t: pd.concat([t, t.head(2).assign(name="Z")]), "'customer_id' of customers.*in 2 rows"),
        ("orders", lambda t: pd.concat([t, t]), "'order_id' of orders.*300 rows copied whole"),
        ("orders", lambda t: t.assign(discount=t.discount * 100), "'discount' of orders.*100 times larger"),
        ("orders", lambda t: t.assign(amount=t.amount / 1000), "'amount' of orders.*times smaller"),
        ("orders", lambda t: t.assign(amount=t.amount * -10), "'amount' of orders.*times larger"),
        ("orders", lambda t: t.assign(amount=t.amount.where(t.index % 2 == 0)), "'amount' of orders is now 50% empty"),
        ("customers", lambda t: t.replace("North", " "), "'region' of customers is now 50% empty"),
        ("orders", lambda t: t.assign(amount=0), "'amount' of orders now holds only zeros"),
        ("orders", lambda t: t.head(0), "orders has no rows"),
    ],
)
def test_a_change_that_would_spoil_the_answer_is_named(table, change, cause):
    found = stops(NET, month(), changed(table, change))
    assert re.search(cause, found) and "\n" not in found


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.assign(weight=t.weight * 1000, note=None),
        lambda t: t.assign(weight=np.nan),
        lambda t: t.assign(order_id=7),
        lambda t: t.replace("refunded", "returned"),
        lambda t: t.astype({"status": "category", "amount": "Float64"}),
        lambda t: t.assign(amount=t.amount.mask(t.index == 3, 1e9)),
        lambda t: t.assign(amount=t.amount.where(t.index % 10 > 0)),
    ],
)
def test_what_the_code_does_not_rely_on_may_change(change):
    assert stops(NET, month(), changed("orders", change)) == ""


@pytest.mark.parametrize("code", [NET, "result = orders.describe()"])
def test_ordinary_months_never_stop_it(code):
    random = np.random.default_rng(0)
    for seed in range(40):
        rows, growth = random.choice([8, 12, 40, 2000], 2), random.uniform(0.4, 2.5)
        assert stops(code, month(1, rows[0], seed=seed), month(12, rows[1], growth, seed)) == "", seed


@pytest.mark.parametrize(
    "choice",
    [
        "orders['status'] != 'refunded'",
        "orders.status.isin(['open', 'refunded'])",
        "orders.status.isin(wanted)",
        "orders.status.eq('refunded')",
        "orders.eval('amount > 5 and status == \"refunded\"')",
        "orders.eval(\"status in ['open', 'refunded']\")",
        "orders.status.str.startswith('refund')",
        "orders.status.str.contains('open|REFUND', case=False)",
        "orders.status.str.contains('^refund')",
        "orders.status.str.fullmatch('refunded')",
        "orders.status.str.upper() == 'REFUNDED'",
        "orders.status.map({'refunded': True}).notna()",
        "orders.amount > orders.groupby('status').amount.mean()['refunded']",
    ],
)
def test_however_a_label_is_named(choice):
    code = f"wanted = {['refunded'] * ('wanted' in choice)}\nresult = orders[{choice}].amount.sum()"
    assert stops(code, month(), month(2)) == ""
    assert "no longer holds" in stops(code, month(), changed("orders", lambda t: t.replace("refunded", "returned")))


@pytest.mark.parametrize("code", ["t['net weight'].sum()", "f'The weight of it all is {t[\"net weight\"].sum()}'"])
def test_a_columns_name_within_other_words_is_no_use_of_it(code):
    table = pd.DataFrame({"weight": [1, 2], "net weight": [1, 2]})
    assert stops(code, {"t": table}, {"t": table.assign(weight=None)}) == ""


def test_a_running_number_has_no_scale_but_what_only_spans_as_much_has():
    old = pd.DataFrame({"ticket": range(1, 201), "stars": [1, 3] * 100})
    new = pd.DataFrame({"ticket": range(90_001, 90_201), "stars": [100, 300] * 100})
    assert re.findall("'(.*)'", stops("t.sum()", {"t": old}, {"t": new})) == ["stars"]


def test_a_number_may_be_a_label():
    new = changed("orders", lambda t: t.replace({"store": {12: 13}}))
    assert "no longer holds 12" in stops("result = len(orders[orders.store == 12])", month(), new)
    assert stops("result = len(orders[orders.store >= 12].head(12))", month(), new) == ""


def test_a_label_belongs_to_its_column_and_to_the_codes_way_of_comparing():
    code = "result = orders[orders.status.str.lower() == 'paid'].note.count()"
    assert stops(code, month(), changed("orders", lambda t: t.replace("paid", "Paid"))) == ""


@pytest.mark.parametrize(
    ("code", "is_stopped"),
    [
        ("a.merge(b, on='k').x.sum()", True),
        ("pd.merge(a, b).x.sum()", True),
        ("a.k.map(b.set_index('k').y).sum()", True),
        ("a.k.map(dict(zip(b.k, b.y))).sum()", True),
        ("a.merge(b, left_on='x', right_on='k').y.sum()", True),
        ("a.merge(b.drop_duplicates('k'), on='k').x.sum()", False),
        ("a.merge(b.groupby('k').y.sum(), on='k').x.sum()", False),
        ("a.merge(b, on=['k', 'j']).x.sum()", False),
        ("b.groupby('k').y.sum()", False),
        ("m = b.groupby('k').y.mean()\nb.merge(m, on='k')", False),
        ("a.merge(b, on='k').groupby('k').x.sum()", True),
    ],
)
def test_a_key_is_what_rows_are_looked_up_by(code, is_stopped):
    a, b = pd.DataFrame({"k": [1, 2, 3], "x": [1, 2, 3]}), pd.DataFrame({"k": [1, 2, 3], "y": [4, 5, 6]})
    if "'j'" in code:
        a, b = a.assign(j=[1, 2, 3]), b.assign(j=[1, 2, 3])
    assert bool(stops(code, {"a": a, "b": b}, {"a": a, "b": b.assign(k=[1, 1, 3])})) == is_stopped
    # The left side was unique only by chance.
    assert stops(code, {"a": a, "b": b}, {"a": a.assign(k=[1, 1, 3], x=[1, 1, 2]), "b": b}) == ""


@pytest.mark.parametrize(
    ("choice", "served", "missed"),
    [
        ("str.lower() == 'paid'", "Paid", "paid "),
        ("str.strip() == 'paid'", "paid ", "Paid"),
        ("str.strip().str.upper() == 'PAID'", " Paid", "payed"),
        ("str.contains('paid', case=True)", "paid up", "Paid"),
    ],
)
def test_only_what_the_code_evens_out_may_change_in_a_label(choice, served, missed):
    code = f"result = orders[orders.status.{choice}].amount.sum()"
    assert stops(code, month(), changed("orders", lambda t: t.replace("paid", served))) == ""
    assert "no longer holds" in stops(code, month(), changed("orders", lambda t: t.replace("paid", missed)))


@pytest.mark.parametrize(
    ("code", "is_stopped"),
    [
        ("t.month.map({'Jan': 1, 'Feb': 2})", False),
        ("order = ['Jan', 'Feb']\nt.groupby('month').size().reindex(order)", False),
        ("t[t.month.isin(['Jan', 'Feb'])]", True),
        ("wanted = ['Jan', 'Feb']\nt[t.month.isin(wanted)]", True),
        ("t.month.map({'Jan': 1, 'Feb': 2})[t.month == 'Jan']", True),
    ],
)
def test_a_mapping_or_an_order_serves_while_it_covers_the_column(code, is_stopped):
    january, february, misspelt = ({"t": pd.DataFrame({"month": [name] * 3})} for name in ("Jan", "Feb", "Febr"))
    assert bool(stops(code, january, february)) == is_stopped
    assert "no longer holds 'Jan'" in stops(code, january, misspelt)


def test_two_rows_may_share_a_time_unless_rows_are_looked_up_by_it():
    old = pd.DataFrame({"at": pd.date_range("2026-03-01", periods=300, freq="h"), "kwh": 2.5})
    new = old.assign(at=old["at"].mask(old.index == 1, old["at"][0]))
    assert stops("t.set_index('at').kwh.resample('D').sum()", {"t": old}, {"t": new}) == ""
    assert "duplicated" in stops("days.map(t.set_index('at').kwh)", {"t": old}, {"t": new})


@pytest.mark.parametrize(
    ("code", "is_stopped"),
    [
        ("orders.drop_duplicates().amount.sum()", False),
        ("orders = orders.drop_duplicates(['customer_id', 'amount'])\norders.amount.sum()", False),
        ("orders.amount.sum() / len(orders.drop_duplicates('customer_id'))", True),
    ],
)
def test_rows_that_come_twice_are_harmless_only_if_the_code_drops_them(code, is_stopped):
    assert ("copied whole" in stops(code, month(), changed("orders", lambda t: pd.concat([t, t])))) == is_stopped


def test_a_day_of_the_year_has_no_scale_but_a_fee_per_day_has():
    old = pd.DataFrame({"day_of_year": [3, 20] * 20, "fee_per_day": [0.15, 0.2] * 20})
    new = pd.DataFrame({"day_of_year": [340, 360] * 20, "fee_per_day": [15, 20] * 20})
    assert re.findall("'(.*)'", stops("t.sum()", {"t": old}, {"t": new})) == ["fee_per_day"]


def test_a_columns_type_gives_no_value_away():
    sparse = pd.DataFrame({"pay": pd.arrays.SparseArray([73519, 1], fill_value=73519)})
    data = {"a": sparse, "b": pl.DataFrame({"kind": pl.Series(["SECRET"], dtype=pl.Enum(["SECRET"]))})}
    script = Program("result = len(a) + len(b)", ("a", "b"), data=data, libraries={"pandas": "3"}).script
    told = CodeAgent(writes(), symbols=data, private=True).chat_messages("How many?")
    assert "pay" in script and "pay" in str(told) and not re.search("SECRET|73519", f"{script}{told}")


def test_a_key_of_two_columns():
    code, rates = "a.merge(b, on=['k', 'j'])", pd.DataFrame({"k": [1, 1, 2], "j": [*"xyx"]})
    assert "'j' and 'k' of b" in stops(code, {"b": rates}, {"b": rates.assign(j="x")})


def test_polars_and_odd_cells():
    old, new = ({name: pl.from_pandas(table) for name, table in each.items()} for each in (month(), month(2, 300, 100)))
    assert "'amount' of orders has changed" in stops("result = orders['amount'].sum()", old, new)
    odd = {
        "t": pd.DataFrame([[[1], {"a": 1}, np.inf, "x", 2**70], [None, "x", 0, 1, 1]], columns=["id", 0, 0.5, *"aa"])
    }
    assert stops("result = t[t == 'x']", odd, odd) == ""


def test_the_record_holds_no_cell_but_the_labels_that_the_code_names():
    df = pd.DataFrame({"kind": ["named", "SECRET"], "pay": [73519.25, 91873.5], "day": pd.Timestamp("1987-06-05")})
    script = Program("result = df[df.kind == 'named']", ("df",), data={"df": df}, libraries={"pandas": "3"}).script
    profile = json.loads(script.partition(RECORD_MARKER)[2].replace("#", ""))["profile"]["df"]
    assert profile["columns"]["kind"]["labels"] == {"named": 1} and profile["columns"]["pay"]["scale"] == 5.0
    assert not re.search("SECRET|7351|9187|1987", script)


def test_a_program_refuses_or_warns_even_of_a_table_changed_in_place(driver):
    data = month()
    program = CodeAgent(writes(NET), symbols=data).answer("Net?").program
    data["orders"]["discount"] *= 100
    for each in (program, Program.from_script(program.script)):
        with pytest.raises(CodeFailed, match="'discount' of orders has changed its scale"):
            _ = driver.call(each, "run", **data).value
        accepted = driver.call(each, "run", accept_changes=True, **data)
        assert accepted.value.sum() < 0 and "changed its scale" in accepted.warnings[0]


def test_a_label_that_was_edited_out_is_not_missed():
    script = Program(NET, ("orders", "customers"), data=month()).script.replace("== 'paid'", "== 'settled'")
    assert Program.from_script(script).run(**changed("orders", lambda t: t.replace("paid", "settled"))).error is None


@pytest.mark.parametrize(
    ("code", "is_old"),
    [
        ("result = f'Fares fell to {df.fare.sum()}'", True),
        ("result = {'note': 'Fares fell to ${}'.format(df.fare.sum())}", True),
        ("result = len(df)\nprint('Rides fell to ' + str(result))", True),
        ("result = f'Fares fell most in {df.city[0]}'", True),
        ("result = (len(df), f'Rides fell to {len(df)}')", True),
        ("result = f'rose {len(df)}%'", True),
        ("result = 'stieg %d' % len(df)", True),
        ("result = f'{len(df)}% higher'", True),
        ("result = [{'trend': 'rose', 'by': len(df)}]", True),
        ("word = 'rose'\nresult = f'{word} {len(df)}'", True),
        ("result = dict(summary='Fares fell sharply.', rides=len(df))", True),
        ("result = 'rose' if len(df) > 1 else 'fell'", False),
        ("result = df.assign(way='up').way[0]", False),
        ("result = len(df)\nprint(f'Rides: {result}', {'increase': result})", False),
        ("result = f'{len(df)} kg'", False),
        ("result = ['New York', str(len(df))]", False),
    ],
)
def test_a_sentence_is_said_to_be_old(df, code, is_old):
    program = Program(code, ("df",), data={"df": df})
    assert (program.run().warnings, program.run(df=df).warnings) == ((), (OLD_WORDS,) * is_old)


def test_findings_that_are_printed_too_lose_their_words(df):
    code = "text = f'Fares fell to {df.fare.sum()}.'\nprint(text)\nresult = {'findings': text}"
    result = Program(code, ("df",)).run(df=df)
    assert "fell" not in f"{result.stdout}{result.value}" and "9.0" in str(result.answer)


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        ("Fares fell to {n:,.2f}.", ["1,234.50"]),
        ("{city} fell by {n:,.0f}, to {n / 1e4:.1%}", ["New York", "1,234", "12.3%"]),
        ("Worst: {city} {n}", []),
    ],
)
def test_figures_are_taken_out_whole_or_not_at_all(text, figures):
    findings = Findings(text.replace("n / 1e4", "share").format(n=1234.5, share=0.12345, city="New York"))
    code = f"result = {{'findings': f{text!r}}}"
    assert [row["value"] for rows in without_old_words(findings, code)["tables"].values() for row in rows] == figures
