"""An analyst looks, explains, asks back and gives findings."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Literal

import pandas as pd
import pytest
from pydantic import BaseModel

from codeagent import ChatAgent, CodeAgent, CodeStatus, Findings, InputError, Limits, Message, NeedsClarification, Store
from codeagent.agents.code.answer_checks import require_computed_figures
from codeagent.agents.code.program import Program
from codeagent.agents.code.typed_figures import typed_figures
from codeagent.core.messages import Image, ToolCall
from codeagent.sandbox.languages import in_language
from codeagent.testing import ScriptedModel
from tests.support.analysts import analyst
from tests.support.cli import codeagent
from tests.support.code import everything_sent, told, writes
from tests.support.model_server import Status

said = Message.assistant
MEAN = "result = df.price.mean()"
DRAW = "df.plot(title='Rides')\nplt.show()"
FINDINGS = """
by_city = df.groupby("city").price.sum()
by_city.plot.bar(title="Revenue by city")
result = {"findings": f"**Oslo** leads with {by_city.max():.2f}.", "tables": {"By city": by_city}}
"""


def sized(window, *replies):
    model = writes(*replies)
    model.context_window = window
    return model


def test_a_print_is_a_look_and_its_variables_stay(driver):
    agent = analyst("oslo = df[df.city == 'Oslo']\nprint(len(oslo))", "oslo.price.max()", "result = oslo.price.sum()")
    result = driver.answer(agent, "Revenue in Oslo?")
    assert (result.answer, result.program.run().value) == (9.5, 9.5)
    assert [each.status for each in result.attempts] == [CodeStatus.CODING, CodeStatus.CODING, CodeStatus.SUCCESS]
    assert told(agent.model, 1).startswith("Output:\n2") and "8.0" in told(agent.model, 2)


def test_the_prompt_says_when_to_look_and_what_is_installed():
    prompt = analyst().chat_messages("?")[0].text
    assert "Look when" in prompt and "Installed: " in prompt and "pandas 3." in prompt
    assert "Look when" not in analyst(private=True).chat_messages("?")[0].text


def test_output_grows_with_the_window_and_shrinks_with_a_limit_of_tokens():
    def shown(window, **settings):
        analyst(model=(model := sized(window, "print('x' * 90_000)", MEAN)), **settings).answer("?")
        return told(model).count("x")

    assert shown(4000) < 1100 < 7000 < shown(None) < 9000 < 20_000 < shown(200_000) < 25_000
    assert shown(200_000, limits=Limits(tokens=80_000)) < 2100


@pytest.mark.parametrize(("window", "limits", "looks"), [(8000, None, 6), (10**6, None, 20), (10**6, 5, 3)])
def test_the_looks_end_with_the_window_or_the_calls(window, limits, looks):
    def reply(request):
        is_over = "no more looks" in request.messages[-1].text
        return f"```python\n{MEAN if is_over else f'print(str({len(request.messages)}) * 5000)'}\n```"

    model = ScriptedModel(reply)
    model.context_window = window
    assert len(analyst(model=model, limits=Limits(model_calls=limits)).answer("?").attempts) == looks + 1


def test_a_chart_is_the_answer_unless_the_model_can_look_at_it():
    assert len(analyst(DRAW).answer("Plot the prices").artifacts) == 1
    assert analyst(DRAW, MEAN).answer("Why are prices up?").value == 4
    model = writes(DRAW, "result = None")
    model.reads_images = True
    assert len(analyst(model=model).answer("Plot the prices").artifacts) == 1
    assert any(isinstance(part, Image) for part in model.requests[1].messages[-1].parts)


def test_a_private_vision_model_sees_no_chart():
    model = writes(DRAW, MEAN)
    model.reads_images = True
    analyst(model=model, private=True).answer("Why?")
    assert not any(isinstance(part, Image) for message in model.requests[1].messages for part in message.parts)


@pytest.mark.parametrize(
    ("replies", "explanation"),
    [
        (
            [f"<think>Hm.</think>I assumed euros.\n```python\n{MEAN}\n```\n```\n4.0\n```\nDone."],
            "I assumed euros.\nDone.",
        ),
        ([f"In euros: ```python {MEAN}```"], "In euros:"),
        (["I assumed euros.\n```python\ndf.prize\n```", f"```python\n{MEAN}\n```"], "I assumed euros."),
        (["In euros.\n```python\ndf.prize\n```", f"In pounds.\n```python\n{MEAN}\n```"], "In pounds."),
        ([MEAN], ""),
        (["Let me look.\n```python\nprint(df)\n```", MEAN], ""),
        (["Let me look.\n```python\nprint(df.prize)\n```", MEAN], ""),
        (
            ["In euros.\n```python\nresult = df.prize\n```", "Let me look.\n```python\ndf.dtypes\n```", MEAN],
            "In euros.",
        ),
    ],
)
def test_the_explanation_is_what_the_model_said_beside_its_code(replies, explanation):
    result = analyst(*map(said, replies)).answer("?")
    assert result.explanation == result.to_dict()["explanation"] == explanation
    assert explanation in result.rendered_response


def test_the_model_can_ask_back(driver):
    error = driver.run(analyst("raise NeedsClarification('Gross or net?')"), "Revenue?").error
    assert isinstance(error, NeedsClarification) and error.question == "Gross or net?"


@pytest.mark.parametrize("kind", ["NoAnswer", "NeedsClarification"])
def test_a_private_analyst_gives_its_caller_no_value_in_a_refusal(kind):
    inner = analyst(f"raise {kind}(f'Only {{df.city[0]}}')", private=True, name="rides")
    outer = ScriptedModel([Message("assistant", (ToolCall("1", "rides", '{"task": "?"}'),)), "Sorry."])
    assert ChatAgent(outer, tools=[inner.as_tool()]).answer("?") == "Sorry."
    assert "Oslo" not in str(outer.requests)


def test_prose_is_an_answer_only_in_a_chat_and_only_with_figures_that_code_gave():
    assert analyst(said("It is cheap."), MEAN).answer("?").value == 4
    replies = ["result = df.price.std()", said("It is 57.3."), said("A spread of 2.86 over 4 rides is wide."), MEAN]
    with (agent := analyst(*replies)).conversation() as chat:
        chat.ask("Spread?")
        assert chat.ask("Is that much?").answer == "A spread of 2.86 over 4 rides is wide."
        assert "57.3, which no code gave" in told(agent.model)
        assert chat.ask("Mean?").value == 4


@pytest.mark.parametrize("claim", ["It is 57.3.", "It rose by 12%."])
def test_a_made_up_figure_is_refused_each_time_and_explains_nothing(claim):
    with analyst(said(claim), said(claim), MEAN).conversation() as chat:
        result = chat.ask("Mean?")
    assert (result.answer, result.explanation) == (4, "")


def test_findings_hold_text_tables_and_charts(driver):
    result = driver.answer(analyst(FINDINGS), "Why?")
    assert isinstance(result.answer, Findings) and result.answer.text == "**Oslo** leads with 9.50."
    assert (result.answer.tables["By city"].to_dict(), len(result.artifacts)) == ({"Lima": 6.5, "Oslo": 9.5}, 1)


@pytest.mark.parametrize(
    "code", ["result = {'findings': f'{len(df)} rides, down 52%.'}", "n = len(df)\nresult = f'Down 52% to {n}.'"]
)
def test_a_typed_figure_goes_back(code):
    agent = analyst(code, FINDINGS)
    assert "9.50" in agent.answer("Why?").answer.text
    assert "52 typed in" in told(agent.model)


class Summary(BaseModel):
    grade: Literal["Kind 71", "Kind 72"] = "Kind 71"
    notes: list[str]


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("result = f'Down 52% to {len(df)}.'", str),
        ("result = {'notes': [f'Down 52% to {len(df)}.']}", Summary),
        ("result = {'rides': len(df), 'change': '-52%'}", None),
        ("print(f'Down 52% to {len(df)}.')\nresult = None", None),
        ("result = {'findings': f'{len(df)} rides', 'tables': {'Down 52%': df}}", None),
        (f"ax = df.plot(title='Down 52%', figsize=(52, 1), legend=False)\n{MEAN}", float),
        (f"drop = 52\nwords = f'Down {{drop}}%'\ndf.plot().set_title(words)\n{MEAN}", None),
        ("df.plot().annotate('-52%', (0, 1))\nprint('A look.')", None),
    ],
)
def test_a_typed_figure_goes_back_from_any_text_or_title(code, kind):
    agent = analyst(code, "raise NoAnswer('No.')", output_type=kind)
    assert agent.run("Why?").error and "has 52 typed in" in told(agent.model)


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("result = {'grade': 'Kind 72', 'notes': [f'{len(df)} rides of the asked 45 in 2025']}", Summary),
        ("result = pd.cut(df.price, [0, 3, 9], labels=['cheap', 'from 4 on to 8']).max()", str),
        ("names = ['Oslo', 'Store 12']\nresult = f'Oslo and Store 12 have {df.city.isin(names).sum()}'", str),
        ("year = 2025\nn = 77\nprint(f'Tried {n} ways')\nresult = f'{len(df)} rides in {year}'", str),
        ("print('Top 5 rides')\nprint(df.head())\nresult = None", None),
        ("result = [{'band': band, 'rides': len(df)} for band in ('18-34', '65+', 'Tier 3')]", None),
        (f"df.price.rolling(3).mean().plot(title=f'Mean of 3, up to {{df.price.max()}}')\n{MEAN}", float),
    ],
)
def test_labels_settings_and_the_users_numbers_are_no_typed_figures(code, kind):
    assert len(analyst(code, MEAN, output_type=kind, checks=False).answer("Under 45?").attempts) == 1


@pytest.mark.parametrize(
    ("title", "typed"),
    [
        ("Figure 1: Top 5 in 2024-03, and 2023/24", set()),
        ("7-day mean per 1,000 riders (Jan 3 = 100), with 95% CI", set()),
        ("Ratings 1-5 in the last 12 months, to 15 March ($000s)", set()),
        ("Down 52% in March, to $1,200", {52, 1200}),
        ("Top 52% gave 10-20% more, in 105 rides", {52, 10, 20, 105}),
    ],
)
def test_a_title_may_name_things_by_number(title, typed):
    assert typed_figures(title, f"plt.title({title!r})", "") == typed


@pytest.mark.parametrize(
    ("words", "typed"),
    [
        ("It is significant at the 5% level (alpha 0.01), or the usual 0.05, with a 95% bootstrap interval.", set()),
        ("In the last 12 months, the top 20% gave a 7-day mean out of 5, per 100k riders, with an R^2 of", set()),
        ("Here are 3 key points. Finding 1: the #1 band (0-6) of those aged 18 to 64, 65+ or $50-$100, at 5pm", set()),
        ("Store 12", set()),
        ("The mean is 4.3 out of 5 (95% CI 4.1-4.5, p = 0.05)", {4.3, 4.1, 4.5, 0.05}),
        ("Last month 412 came, from 120 to 150 a day, a 3-fold rise", {412, 120, 150, 3}),
        ("The top 10 rose 10%", {10}),
    ],
)
def test_a_sentence_may_name_things_by_number(words, typed):
    assert typed_figures(words, f"result = {words!r}", "") == typed


@pytest.mark.parametrize(
    ("code", "typed"),
    [
        ("result = f'90% are under {df.quantile(0.9)}, and 10% over'", set()),
        ("result = f'Over 2.5k: {(df > 2500).sum()}, and over 3 deviations: {(df > 3 * df.std()).sum()}'", set()),
        ("rate = 0.25\nresult = f'With {rate:.0%}: {df.sum() * (1 + rate)}, and 15% more: {df.sum() * 1.15}'", set()),
        ("def best(n=3):\n    return df.nlargest(n).sum()\nresult = f'The best 3 make {best()}'", set()),
        ("result = ''.join(f'{(df < d).sum()} ' for d in (30, 60)) + 'for 30 and 60 days'", set()),
        ("for plan in ['Up to 12 seats']:\n    result = f'{plan}: {(df == plan).sum()}'", set()),
        ("result = df.replace({10: 'Up to 12 seats'})[0]", set()),
        ("mean = 45.67\nresult = f'The mean is {mean}, so {len(df) * mean} in all'", {45.67}),
        ("result = ' '.join(f'- {line}' for line in [len(df), 'It fell 52%'])", {52}),
        ("import json\nresult = json.dumps({'note': 'It fell 52%', 'rows': len(df)})", {52}),
    ],
)
def test_a_setting_may_be_worded_in_other_units_and_reach_the_data_in_any_way(code, typed):
    exec(code, names := {"df": pd.Series([10, 95, 30])})
    assert typed_figures(names["result"], code, "") == typed


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("sql", "SELECT 'Of 30 days, 90%' FROM df WHERE day > now() - INTERVAL '30 days' AND share < 0.9"),
        ("sql", "SELECT CASE plan WHEN 'Up to 12 seats' THEN 1 END FROM df WHERE plan IN ('a', 'Of 30 days, 90%')"),
        ("javascript", "result = df.filter(r => r.plan === 'Up to 12 seats').map(r => r['Of 30 days, 90%'])"),
    ],
)
def test_settings_and_labels_in_other_languages(language, code):
    program = Program(code, ("df",), language=language)
    require_computed_figures(program, ["Of 30 days, 90%", "Up to 12 seats"], "", "", private=False)


def test_a_private_model_is_not_told_which_of_its_numbers_the_data_chose():
    agent = analyst("result = 'It costs 77 now' if df.price.max() > 5 else 'It costs 88 now'", MEAN, private=True)
    agent.answer("?")
    feedback = agent.model.requests[1].messages[-1].text
    assert "a figure typed in" in feedback and "77" not in feedback


def test_the_numbers_of_a_code_prefix_are_the_users():
    agent = analyst("result = f'{goal}, and we have {len(df)}'", MEAN, code_prefix="goal = 'We aim for 77 rides'")
    assert agent.answer("?").value == "We aim for 77 rides, and we have 4"


def test_a_title_may_have_a_number_of_an_earlier_question():
    with analyst(MEAN, f"df.plot(title='Against the goal of 45')\n{MEAN}").conversation() as chat:
        chat.ask("Our goal is 45. Mean?")
        assert len(chat.ask("Draw it").attempts) == 1


@pytest.mark.parametrize(
    ("language", "typed", "sound"),
    [
        (
            "sql",
            "SELECT 'Down 52% to ' || count(*) FROM df",
            "SELECT 'Over 3, not Store 12: ' || count(*) FROM df WHERE price > 3 AND city <> 'Store 12'",
        ),
        (
            "javascript",
            "result = `Down 52% to ${df.length}.`",
            "result = `Over 3, not Store 12: ${df.slice(3).filter(r => r.city !== 'Store 12').length}`",
        ),
    ],
)
def test_typed_figures_in_other_languages(language, typed, sound):
    replies = (said(f"```{language}\n{code}\n```") for code in (typed, sound))
    agent = analyst(*replies, output_type=str, runtime=in_language(language, None))
    assert agent.answer("Why?").value.startswith("Over 3") and "has 52 typed in" in told(agent.model)


def test_a_run_of_format_3_keeps_its_typed_figures_and_its_explanation(monkeypatch):
    replies = said("Let me look.\n```python\nprint(df)\n```"), "result = f'Down 52% to {len(df)}.'"
    with Store("runs.db") as store:
        with monkeypatch.context() as earlier:
            earlier.setattr("codeagent.store.journalled.JOURNAL_FORMAT", 3)
            analyst(*replies, output_type=str, store=store).answer("?", run_id="old")
        result = analyst(output_type=str, store=store).replay("old").unwrap()
    assert (result.value, result.explanation) == ("Down 52% to 4.", "Let me look.")


@pytest.mark.parametrize(
    ("code", "typed"),
    [
        ("result = f'Sales fell 52% to {len(df)}, or $1,200.50 and 3.5k.'", {52, 1200.5, 3.5}),
        ("drop = -52\nresult = f'Sales moved {drop}% over {len(df)} rows'", {52}),
        ("result = f'Sales fell {0.52:.0%} over {len(df)} rows'", {0.52}),
        ("lines = [str(len(df))]\nlines.append('It fell by 52%')\nresult = ' '.join(lines)", {52}),
        ("result = f'It fell 100% in {len(df) * 100} rows'", {100}),
        ("result = 'It fell {} rows, or 52%'.format(len(df))", {52}),
        ("result = 'It fell by %.1f in 52 weeks' % len(df)", {52}),
        ("result = 'It fell {}%, %d'.format(52) if 1 else 'or %d%%' % 53", {52, 53}),
        ("n = 52\nresult = 'It fell ' + str(n)", {52}),
        ("a, d = 12.5, {'b': 52}\nresult = f'{a}, {d[\"b\"]} and {round(7.25, 1)}'", {12.5, 52, 7.25}),
        ("import textwrap\nresult = textwrap.dedent('  Sales:\\n  down 52%')", {52}),
        ("dict(rotation=40)\nresult = f'Down 40% to {len(df)}'", {40}),
        ("n = 0\nfor d in df:\n    n += d < 5\nresult = f'{n} are small, or {round(n * 100 / 3, 1)}%'", set()),
        ("edges = [0, 30, 100]\nresult = f'From 30 to {edges[2]}: {df.isin(edges).sum()}'", set()),
        ("result = f'1. COVID-19, in Q3 of 2025, the 3rd quarter\\n2. {len(df):12,.2f} and {len(df):5}'", set()),
        ("result = f'The top 2: {len(df.head(2))}; over 90 days: {sum(d > 90 for d in df)}'", set()),
        ("days = 90\nresult = f'Over {days} days, or 90: {sum(d > days for d in df)}'", set()),
        ("result = f'Store 12 has {df == \"Store 12\"}, and the asked 45'", set()),
        ("print('Looked at 77 rows')\nresult = f'{len(df)} rows'", set()),
        ("result = 'It is {:.2f}, or %5d'.format(len(df)) % 1 if 0 else '{0} rows'.format(len(df))", set()),
    ],
)
def test_figures_that_count_as_typed(code, typed):
    exec(code, names := {"df": pd.Series([10, 95, 30])})
    assert typed_figures(names["result"], code, "Under 45?") == typed


@pytest.mark.parametrize(
    ("code", "is_sound"),
    [
        ("result = (df.rating >= 5).sum()", True),
        ("best = 5\nresult = (df.rating >= best).sum()", True),
        ("result = df.rating.sum() / 5", False),
        ("best = 5\nresult = df.rating.sum() / best", False),
    ],
)
def test_a_threshold_that_a_look_printed_is_not_a_copied_figure(code, is_sound):
    result = analyst("print(df.rating.max())", code, MEAN, reusable=True).answer("Top marks?")
    assert (len(result.attempts) == 2) is is_sound
    assert not result.program.why_typed_in


def test_definitions_reach_the_model_even_in_private():
    Path("codeagent.md").write_text("Dear means over 7.")
    Path("terms.md").write_text("\ufeffGood means 5 stars.", encoding="utf-8")
    for definitions in ("Good means 5 stars.", Path("terms.md")):
        agent = analyst(MEAN, definitions=definitions, private=True).replace(temperature=0.1)
        agent.answer("?")
        assert everything_sent(agent.model).count("Dear means over 7.\n\nGood means 5 stars.") == 1
    with pytest.raises(InputError, match=r"absent\.md"):
        analyst(definitions=Path("absent.md"))
    with pytest.raises(InputError, match=r"file name 'terms\.md'"):
        analyst(definitions="terms.md")
    assert "Good means" in codeagent("ask", "?", "rides.csv", "--definitions", "terms.md", replies=[MEAN]).sent


def test_the_command_shows_findings_and_writes_their_tables():
    analyst()
    ended = codeagent("ask", "Why?", "rides.csv", "--out", "a.csv", replies=[FINDINGS])
    assert "leads with 9.50.\n\nBy city\ncity  price\n----  -----\nLima    6.5" in ended.out
    assert Path("a.csv").read_text("utf-8-sig").split() == ["city,price", "Lima,6.5", "Oslo,9.5"]
    as_json = json.loads(codeagent("ask", "Why?", "rides.csv", "--json", replies=[FINDINGS]).out)
    assert as_json == {"text": "**Oslo** leads with 9.50.", "tables": {"By city": {"Lima": 6.5, "Oslo": 9.5}}}


def test_an_agent_file_takes_the_files_and_outputs_of_ask():
    analyst()
    Path("agents").mkdir()
    Path("agents/old.csv").write_text("price\n1\n")
    Path("agents/a.yaml").write_text("version: 1\nkind: code\nfiles: [old.csv]\ndefinitions: Dear means over 7.\n")
    options = ["--out", "a.json", "--save", "a.py", "--report", "a.html"]
    ended = codeagent("run", "agents/a.yaml", "Mean?", "rides.csv", *options, replies=["result = 4.0", MEAN])
    assert (ended.code, json.loads(Path("a.json").read_text())) == (0, 4) and "Dear means" in ended.sent
    assert "Mean?" in Path("a.html").read_text() and codeagent("rerun", "a.py", "--json").out == "4.0\n"
    assert codeagent("run", "agents/a.yaml", "Mean?", "--json", replies=[MEAN]).out == "1.0\n"
    Path("chat.yaml").write_text("version: 1\nkind: chat\n")
    assert "for the kind code" in codeagent("run", "chat.yaml", "Hi", "rides.csv", replies=[Status(500)]).err


def test_runs_stored_before_an_analyst_could_look_keep_their_rules(driver):
    with closing(sqlite3.connect("old.db")) as old:
        old.executescript((Path(__file__).with_name("fixtures") / "format_2.sql").read_text())
    with Store("old.db") as store:
        for run_id, settings, answer in [
            ("printed", {}, "4"),
            ("typed", {}, "Up by 52%"),
            ("threshold", {"output_type": int, "reusable": True}, 2),
            ("looks", {"output_type": int}, 4),
        ]:
            assert driver.call(analyst(store=store, **settings), "replay", run_id).unwrap().answer == answer
        assert driver.call(analyst("df.price.sum()", store=store), "resume", "down").unwrap().value == 16


def test_a_plain_code_agent_still_takes_its_first_clean_run():
    assert CodeAgent(writes("print(4)")).answer("?").answer == "4"
