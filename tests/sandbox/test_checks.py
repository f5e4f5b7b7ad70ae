import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent.core.execution import SUSPICION_KINDS
from codeagent.sandbox.replies import read_execution
from codeagent.sandbox.values import Malformed
from tests.support.cases import ordinary_programs
from tests.support.checked_programs import SETS, read_set, score
from tests.support.runtimes import started

TABLES = {
    "orders": pd.DataFrame(
        {"id": [1, 2, 3], "fee": [5.0, 7.0, 9.0], "city": ["Oslo", "Lima", None], "kg": ["1", "1,200", "n/a"]}
    ),
    "lines": pd.DataFrame({"id": [1, 1, 1, 2, 4, 4], "qty": [1, 2, 3, 4, 5, 6]}),
}
JOIN = "joined = orders.merge(lines, on='id', how='left')\n"
SLIPS = {
    "repeated_rows": (f"{JOIN}joined.fee.sum()", "rows of `orders`, so 3 rows count as 5"),
    "unmatched_rows": ("\nlines.merge(orders)", "lost 2 of the 6 rows of `lines`, whose keys are not in `orders`"),
    "missing_keys": ("\norders.groupby('city').fee.sum()", "left out 1 of 3 rows, whose 'city' is missing"),
    "unknown_label": ("\norders[orders.city == 'Olso'].fee.sum()", "'city' equals 'Olso'. The nearest is 'Oslo'"),
    "no_rows": ("\norders[orders.fee > 99].fee.sum()", "sum() of 'fee' was taken over no rows"),
    "coerced_values": ("import pandas as pd\npd.to_numeric(orders.kg, errors='coerce')", "1 of the 3 values of 'kg'"),
    "decimal_commas": ("import pandas as pd\npd.Series(['576,5']).str.replace(',', '')", "'576,5' became '5765'"),
    "ignored_assignment": ("\norders['fee'][0] = 1", "pandas ignored this change"),
    "made_up_data": ("\norders = [{'fee': 1}]", "`orders` was given as an input"),
}


@pytest.fixture(scope="module")
def landlock():
    runtime = started("landlock")
    yield runtime
    runtime.close()


def checked(runtime, code, **symbols):
    with runtime.open(TABLES | symbols) as sandbox:
        done = sandbox.run(code, checks=True)
    assert done.error is None, done.error.traceback
    return done


def kinds(runtime, code, **symbols):
    return [each.kind for each in checked(runtime, f"import pandas as pd, numpy as np\n{code}", **symbols).suspicions]


@pytest.mark.parametrize("name", ["landlock", "docker", "restricted"])
def test_each_kind_fires_with_its_counts_and_line_only_when_asked_and_changes_nothing(name):
    assert SLIPS.keys() == SUSPICION_KINDS.keys()
    with started(name) as runtime, runtime.open(TABLES) as plain, runtime.open(TABLES) as watched:
        for kind, (code, words) in SLIPS.items():
            before, after = plain.run(code), watched.run(code, checks=True)
            [suspicion] = after.suspicions
            assert (suspicion.kind, suspicion.line, before.suspicions) == (kind, 2, ())
            assert words in suspicion.message
            assert (repr(after.value), after.stdout, after.error) == (repr(before.value), before.stdout, None)
        assert watched.fingerprint() == plain.fingerprint()


def test_made_up_data_is_seen_without_pandas_which_stays_unloaded(runtime):
    with runtime.open({"rates": {"EUR": 1.1}, "fetch": lambda: 1}) as sandbox:
        assert not sandbox.run("rates = {key: 2 * each for key, each in rates.items()}", checks=True).suspicions
        done = sandbox.run("def fetch():\n    return 7\nrates = {'EUR': 1.0}", checks=True)
    assert [(each.kind, each.line) for each in done.suspicions] == [("made_up_data", 1), ("made_up_data", 3)]


@pytest.mark.parametrize(
    ("cells", "cleaning", "is_a_slip"),
    [
        (["12", None, "1.234,50 €"], "str.replace(r'[^\\d]', '', regex=True)", True),
        (["1.234,50"], "str.replace(',', '')", True),
        (["0,1234"], "str.strip().str.replace(',', '')", True),
        (["1.234,50"], "str.replace('.', '').str.replace(',', '.')", False),
        (["1,200", "1,20,000", "$1,234.50"], "str.replace(',', '')", False),
        (["5,5 kg"], "str.replace(' kg', '')", False),
        (["Oslo, 12", "1,2,3"], "str.replace(',', '')", False),
    ],
)
def test_a_dropped_decimal_comma_is_told_from_a_separator_of_thousands(landlock, cells, cleaning, is_a_slip):
    assert kinds(landlock, f"pd.Series(cells).{cleaning}", cells=cells) == ["decimal_commas"] * is_a_slip


def test_checks_import_no_library(landlock):
    with landlock.open() as sandbox:
        assert sandbox.run("import sys\n{'pandas', 'numpy'} & sys.modules.keys()", checks=True).value == set()


def test_a_join_is_remembered_in_later_pieces_and_in_forks(landlock):
    with landlock.open(TABLES) as sandbox:
        assert not sandbox.run(JOIN, checks=True).suspicions
        with sandbox.fork() as fork:
            for each in (fork, sandbox):
                assert [one.kind for one in each.run("joined.fee.mean()", checks=True).suspicions] == ["repeated_rows"]
                assert not each.run("joined.qty.sum()", checks=True).suspicions


def test_failed_code_keeps_the_suspicion_that_explains_it(landlock):
    with landlock.open(TABLES) as sandbox:
        done = sandbox.run("orders[orders.city == 'oslo'].fee.iloc[0]", checks=True)
    assert (done.error.type, [each.kind for each in done.suspicions]) == ("IndexError", ["unknown_label"])


KNOWN_MISSES = {
    "a join on the index, then a filter",
    "visits without drugs drop out of the mean",
    "trips counted with len",
    "a replacement that never happens",
}


@pytest.mark.parametrize("name", SETS)
def test_slips_are_caught_and_sound_programs_left_alone(landlock, name):
    missed, warned = score(landlock, name)
    assert (set(missed) - KNOWN_MISSES, warned) == (set(), [])
    assert len(missed) <= 0.1 * sum(each.slip != "sound" for each in read_set(name)[1])


QUIET = [
    "orders.merge(lines, how='left', validate='1:m').fee.sum()",
    f"{JOIN}joined.drop_duplicates('id').fee.sum(), joined.fee.max(), joined.groupby('id').fee.mean()",
    f"{JOIN}joined.drop_duplicates('id', inplace=True, ignore_index=True)\njoined.fee.sum()",
    f"{JOIN}joined.sort_values('qty', ignore_index=True, ascending=False).head(2).fee.sum()",
    "lines.merge(orders, how='inner'), pd.merge(lines, orders, 'inner'), lines.merge(orders[orders.fee > 6])",
    "orders.groupby('city', dropna=True).fee.sum(), orders.pivot_table('fee', 'city', dropna=True)",
    "orders.city.isin(['Oslo', 'oslo', '']), orders.head(1).city == 'Lima', orders.fee == 0",
    "[(orders[name] == '?').sum() for name in orders]",
    "pd.to_numeric(orders.kg.replace('1,200', None), errors='coerce')",
    "orders[['id', 'city']].apply(pd.to_numeric, errors='coerce')",
    "try:\n    orders.fee.astype(int)\nexcept ValueError:\n    pass\norders.dropna()",
    "try:\n    orders.fee\nexcept NameError:\n    orders = pd.DataFrame({'fee': [1]})",
    "orders.to_csv('o.csv')\norders = pd.read_csv('o.csv')",
    "kept = []\nfor fee in orders.fee:\n    kept.append(fee)\norders = pd.DataFrame({'fee': kept})",
    "orders = pd.DataFrame()\norders['qty'] = lines.qty",
    "new = pd.DataFrame({'fee': [3.0]})\nnew.fee / orders.fee.mean()",
    f"{JOIN}joined.describe(), joined.corr(numeric_only=True), repr(joined), joined.info(), orders[:0].describe()",
]
LOUD = {
    "lines.pipe(pd.merge, orders)": "unmatched_rows",
    "pd.merge(left=lines, right=orders)": "unmatched_rows",
    "orders.merge(lines, left_on='id', right_on=lines.qty + 9, how='inner')": "unmatched_rows",
    f"{JOIN}joined.groupby('id').agg({{'fee': [np.sum]}})": "repeated_rows",
    f"{JOIN}joined.groupby('id').fee.agg(lambda fees: fees.sum())": "repeated_rows",
    f"{JOIN}joined.loc[joined.qty < 3, 'fee'].mul(1.2).round().sum()": "repeated_rows",
    f"{JOIN}joined.drop_duplicates(['id', 'qty']).fee.sum()": "repeated_rows",
    f"{JOIN}joined.id.count()": "repeated_rows",
    "orders.set_index('id').join(lines.set_index('id')).query('qty < 3').fee.sum()": "repeated_rows",
    "orders.city.map({'oslo': 1, 'Lima': 2})": "unknown_label",
    "'Bergen' != orders['city']": "unknown_label",
    'orders.query(\'city in ["Oslo", "Lim"]\')': "unknown_label",
    "(orders.fee * np.nan).sum()": "no_rows",
    "orders.loc[orders.id > 1]['fee'] = 0": "ignored_assignment",
    "orders[orders.id > 1].fee = 0": "ignored_assignment",
    "orders.double = orders.fee * 2": "ignored_assignment",
}


@pytest.mark.parametrize(("code", "expected"), [*((code, None) for code in QUIET), *LOUD.items()])
def test_ways_of_writing(landlock, code, expected):
    assert kinds(landlock, code) == ([expected] if expected else [])


@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(0, 12), st.randoms())
def test_repeats_are_reported_exactly_when_the_sum_is_wrong(landlock, keys, most, random):
    steps = [f"[lambda d: d.n < {most}]", ".sort_values('n', ascending=False)", ".reset_index(drop=True)", ".iloc[1:]"]
    steps += [".sample(frac=0.8, random_state=1)", ".merge(pd.DataFrame({'n': range(12)}), how='left')"]
    code = f"import pandas as pd\nd = a.merge(b, how='left'){''.join(random.sample(steps, 4))}\nd.x.sum(), list(d.k)"
    a, b = pd.DataFrame({"k": range(6), "x": np.arange(6.0) + 1}), pd.DataFrame({"k": keys, "n": range(len(keys))})
    done = checked(landlock, code, a=a, b=b)
    kept = done.value[1]
    said = [each.message for each in done.suspicions if each.kind == "repeated_rows"]
    assert len(said) == (len(set(kept)) < len(kept))
    assert all(f"{len(set(kept))} rows count as {len(kept)}." in each for each in said)


NOISY = """
import pandas as pd, traceback, warnings, inspect, pickle
warnings.showwarning = lambda text, kind, file, line, *_: print(kind.__name__, line)
a = pd.DataFrame({"k": [1, 1], "x": [1.0, 2.0]})
a.merge(pd.DataFrame({"k": [1.5]}), how="left")
pd.to_datetime(pd.Series(["13/01/2024"]), errors="coerce")
a["x"][0] = 5
a["x"].fillna(0, inplace=True)
a.merge(a, on="k", copy=False)
try:
    a.merge(a, on="z")
except KeyError as error:
    print([frame.name for frame in traceback.extract_tb(error.__traceback__)])
joined = a.merge(a, on="k")
print(inspect.signature(pd.merge), joined.attrs, len(pickle.dumps(joined)), a.groupby("k").x.agg(pd.Series.sum))
"""


def test_warnings_tracebacks_and_pickles_are_those_of_plain_pandas(landlock):
    plain = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True, check=True).stdout
    assert plain.count("Warning") >= 3
    assert checked(landlock, NOISY).stdout == plain


def test_ordinary_programs_give_the_same_values(landlock):
    for program in ordinary_programs():
        with landlock.open() as sandbox:
            assert sandbox.run(program["code"], checks=True).value == program["expect"], program["id"]


def test_a_flood_of_slips_is_cut_short(landlock):
    code = "\n".join(f"orders.city == '{'x' * 5000}{n}'" for n in range(30))
    suspicions = checked(landlock, code).suspicions
    assert len(suspicions) == 10
    assert all(len(each.message) < 400 for each in suspicions)


@pytest.mark.parametrize("sides", ["orders, lines", "twice, lines", "twice, twice"])
def test_the_advice_for_repeats_that_are_meant_runs_and_quiets_the_check(landlock, sides):
    code = f"import pandas as pd\npd.merge({sides}, on='id', how='left', suffixes=('', '2'), ...).fee.sum()"
    twice = TABLES["orders"].iloc[[0, 0, 1]]
    [suspicion] = checked(landlock, code.replace("...", ""), twice=twice).suspicions
    advice = re.search('validate=".*"', suspicion.message)[0]
    assert not checked(landlock, code.replace("...", advice), twice=twice).suspicions


def test_the_columns_of_one_conversion_make_one_suspicion(landlock):
    rain = pd.DataFrame({f"m{n}": ["1.5", "T" if n < 12 else "M"] for n in range(1, 13)})
    [suspicion] = checked(
        landlock, "import pandas as pd\nrain.apply(pd.to_numeric, errors='coerce')", rain=rain
    ).suspicions
    assert "Likewise in 11 more: 'm2' ('T'), " in suspicion.message and suspicion.message.endswith("'m12' ('M').")


def read(*suspicions):
    return read_execution([None, False, "", [], None, *suspicions], "", line_count=3).suspicions


def test_the_host_bounds_what_a_guest_says_and_words_the_private_form_itself():
    [suspicion] = read(["no_rows", "secret\x1b" * 9999, 4111])
    assert len(suspicion.message) < 1500
    assert "\x1b" not in suspicion.message
    assert suspicion.private_message == SUSPICION_KINDS["no_rows"]
    assert read(["no_rows", "secret", 3])[0].private_message == f"Line 3: {SUSPICION_KINDS['no_rows']}"
    for bad in ([["secret", "", 1]], [["no_rows", 1, 1]], ["no_rows"], [["no_rows", "", 1]] * 11):
        with pytest.raises(Malformed):
            read(*bad)
