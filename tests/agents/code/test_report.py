import io
import json
import socket
from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image
from pydantic import BaseModel

from codeagent import CodeAgent, CodeFailed, Disagreement, InputError, Limits, ModelError, NeedsClarification, Usage
from codeagent.agents.code.report import save_report
from codeagent.analysis.analyst import Analyst
from codeagent.core.execution import Artifact
from tests.support.browser import chromium
from tests.support.code import writes

LIVE = "body :is(script, iframe, svg, object, embed, a, form, link, meta, base, style, [onerror], [onload], [style])"
CHART = "import matplotlib.pyplot as plt\nplt.plot([1, 2])"
ARRAY_NOTE = "An array of shape (2000,), with its middle left out."
# The contrast of an element's text with all that is painted behind it, as WCAG defines it.
CONTRAST = """(() => {
  const pen = document.createElement('canvas').getContext('2d'), layers = [];
  for (let at = node; at; at = at.parentElement) layers.unshift(getComputedStyle(at).backgroundColor);
  const painted = colours => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(each => ((each / 255 + .055) / 1.055) ** 2.4);
    return .2126 * r + .7152 * g + .0722 * b + .05;
  };
  const back = painted(layers), text = painted([getComputedStyle(node).color]);
  return Math.max(back / text, text / back);
})()"""


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def show(tab, tmp_path):
    return lambda outcome, **view: tab.open(save_report(outcome, tmp_path / "report.html"), **view)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def answered(*code, **settings):
    return CodeAgent(writes(*code), **settings).answer("How much?")


def png(size=(3, 2)):
    Image.new("1", size).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def test_a_report_holds_the_whole_story(show, df):
    code = f'{CHART}\nprint("drawn")\nresult = df.groupby("city").fare.mean()'
    result = answered("df.price", code, symbols={"df": df})
    page = show(replace(result, usage=Usage(1200, 34, cost=0.0123), duration=2.5))
    assert page.each("h1") == page.each("title") == ["How much?"]
    assert page.each("tr", "[...node.cells].map(cell => cell.textContent)") == [
        ["city", "fare"],
        ["Lima", "2.0"],
        ["Oslo", "3.5"],
    ]
    assert page.each("img", "node.naturalWidth > 100") == [True]
    assert page.each("code", "[node.textContent, node.checkVisibility()]") == [[code, False], ["df.price", False]]
    assert page.each(".keyword") == ["import", "as"]
    assert "drawn" in page.each("samp")
    assert "AttributeError" in page.each("details")[1]
    assert page.each(".spend li") == ["Model scripted:model", "Tokens 1,200 in, 34 out", "Cost $0.0123", "Time 2.5 s"]
    assert (page.requests, page.complaints) == ([], [])


def test_findings_come_first_and_the_code_last(show, df):
    text = "# Fares\nThey **rose** to {df.fare.max()}.\n\n- one\n- two\n\n| a | b |\n|---|--:|\n| x | y |"
    code = f"{CHART}\nplt.savefig('fares_by_day.png')\nresult = {{'findings': f{text!r}, 'tables': {{'Rides': df}}}}"
    said = {"warnings": ("A join lost rows.", "Doubt."), "notes": ("Doubt.",), "explanation": "I *assumed* euros."}
    page = show(replace(answered(code, symbols={"df": df}), agreement=(2, 3), **said))
    assert page.each("h2, h3, figcaption, summary") == [
        *["Findings", "Fares", "Figure 1. Fares by day", "Rides", "Warnings", "Notes on the data"],
        *["Method and assumptions", "Agreement", "Code"],
    ]
    assert page.each("strong, em, .findings li, .warnings li") == ["rose", "one", "two", "A join lost rows.", "assumed"]
    assert page.each(".findings td", "getComputedStyle(node).textAlign") == ["left", "right"]
    assert "2 of 3 independent" in page.each("body")[0] and "Read the warning" in page.each(".caution")[0]
    assert (page.each("details", "node.open"), page.complaints) == ([False], [])


def test_markdown_can_do_nothing_even_without_a_policy(tab, tmp_path, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    lines = [f"![a]({url})", f"[b]({url})", f"<{url}>", "[c](javascript:window.ran=1)", f"[d]: {url}", "![d]"]
    lines += ["<script>window.ran=1</script>", f'<img src="{url}" onerror="window.ran=1">', "</div><h1>e"]
    text = "\n\n".join([*lines, '```"><b>\n<b>\n```', "&#x202e;f"])
    result = replace(answered("result = {'findings': text}", symbols={"text": text}), explanation=text)
    (path := tmp_path / "page.html").write_text(f"<!doctype html><meta charset=utf-8>{result._repr_html_()}")
    page = tab.open(path)
    assert (page.evaluate("window.ran"), page.each(f"{LIVE}, img, b"), page.requests) == (None, [], [])
    assert page.each(".words p") == [*lines, r"\u202ef"] * 2


def test_rival_answers_and_a_question_back(show, tab, tmp_path):
    response = CodeAgent(writes("1")).run("How much?")
    rivals = [replace(answered(code), explanation=f"By {code}.") for code in ("1 + 1", "1 + 2")]
    page = show(replace(response, content=None, error=Disagreement(rivals)))
    assert page.each(".rival :is(.headline, .words p, code)") == ["2", "By 1 + 1.", "1 + 1", "3", "By 1 + 2.", "1 + 2"]
    assert page.each("h1, h2") == ["How much?", "No answer", "The rival answers"]
    asked = replace(response, content=None, error=NeedsClarification("Which year?"))
    page = tab.open(save_report(asked, tmp_path / "asked.html"))
    assert page.each("h2, .words p") == ["The model needs to know", "Which year?"]


def test_on_paper_no_column_is_cut_off(show, df):
    code = "result = df.assign(**{f'column_number_{n}': 1234567.125 for n in range(25)})"
    page = show(answered(code, symbols={"df": df}), media="print", width=660, scheme="dark")
    assert max(page.each("td", "node.getBoundingClientRect().right")) <= 660
    assert page.each("details", "node.checkVisibility()") == [False]
    assert min(page.each("h1, td", CONTRAST)) >= 4.5


def test_on_a_phone_a_date_stays_on_one_line(show, df):
    code = "result = df.assign(day='2026-03-01', **{f'column_{n}': 1234567.125 for n in range(9)})"
    page = show(answered(code, symbols={"df": df}), width=360)
    assert max(page.each("td", "node.getBoundingClientRect().height")) < 40


def test_a_result_knows_its_question_and_spend(driver):
    response = driver.run(CodeAgent(writes("1 / 0", "result = 1")), "One?")
    result = response.content
    assert (result.question, result.usage, result.model) == ("One?", response.usage, response.model)
    assert 0 < result.duration <= response.duration


@pytest.mark.parametrize("in_notebook", [False, True])
def test_hostile_text_stays_text(tab, tmp_path, listener, in_notebook):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    text = f"""</title></style></pre></td>"'><script>window.ran=1</script><img src="{url}">{{{{7*7}}}}&amp;<!--"""
    name = '"><img src=x onerror=window.ran=1>'
    pd.DataFrame({text: [text], "n": [1]}).to_csv(table := tmp_path / f"{name}.csv", index=False)
    files = {f"{name}.svg": '<svg onload="window.ran=1">MARKUP</svg>', "a.html": f"MARKUP{text}", "b.png": "<svg>"}
    code = (
        f"for name, data in {files!r}.items():\n    open(name, 'w').write(data)\n"
        f"with open({name + '.png'!r}, 'wb') as file:\n    file.write({png()!r})\n"
        f"print(df.columns[0])\nresult = {{df.columns[0]: df}}"
    )
    result = Analyst(table, model=writes("raise ValueError(df.columns[0])", code, name=text)).answer(text)
    path = tmp_path / "page.html"
    if in_notebook:  # There is no policy there, so escaping alone must do.
        path.write_text(f"<!doctype html><meta charset=utf-8>{result._repr_html_()}")
    else:
        replace(result, notes=(text,)).save_report(path)
    page = tab.open(path)
    assert (page.evaluate("window.ran"), page.each(LIVE), page.requests, page.complaints) == (None, [], [], [])
    for place in ("h1", "h3", "th", "td", "samp"):
        assert page.each(place)[0] == text
    assert page.each("code")[0] == code
    assert text in page.each(".failure")[0] and text in page.each(".spend")[0]
    assert page.each("img", "[node.alt, node.naturalWidth]") == [["Figure 1. Img src=x onerror=window.ran=1", 3]]
    assert page.each("h1 + p") == [f"Data: {name}.csv"]
    assert len(page.each(".made li")) == len(files)
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_the_policy_stops_markup_that_got_in(tab, tmp_path, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    markup = (
        f'<script>window.ran=1</script><img src="{url}" onerror="window.ran=1"><link rel=stylesheet href="{url}">'
        "<style>h1 { display: none }</style>"
    )
    path = answered("1").save_report(tmp_path / "report.html")
    path.write_text(path.read_text().replace("<body>", f"<body>{markup}"))
    page = tab.open(path)
    assert (page.evaluate("window.ran"), page.each("h1", "node.checkVisibility()")) == (None, [True])
    assert len(page.complaints) >= 4
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_characters_that_hide_or_reorder_text_are_spelt_out(show):
    result = replace(answered("1"), question="a\ud800\x00", code="x = 1  # \u202eevil")
    page = show(result)
    assert page.each("h1, code") == [r"a\ud800\x00", r"x = 1  # \u202eevil"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_readable_in_both_schemes_on_a_phone(show, df, scheme):
    code = "result = df.assign(**{f'wide{n}': 'x' * 80 for n in range(9)})  # Wide."
    page = show(answered("1 / 0", code, symbols={"df": df}), scheme=scheme, width=380)
    page.each("details", "node.open = true")
    assert min(page.each("h1, h2, th, td, pre, span, summary, li", CONTRAST)) >= 4.5
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    background = Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((2, 2))
    assert (background < 50) == (scheme == "dark")


def test_what_is_huge_is_cut_and_counted(show, tmp_path):
    table = "pd.DataFrame(np.zeros((5000, 45))).astype({0: object})"
    result = answered(f"import numpy as np, pandas as pd\nresult = {table}\nresult.iloc[0, 0] = 'x' * 100_300")
    figures = [Artifact(f"{number}.png", "image/png", png()) for number in range(75)]
    giant = Artifact("giant.png", "image/png", png((6000, 6000)))
    page = show(replace(result, stdout="y" * 1_020_000, artifacts=(giant, *figures)))
    assert (len(page.each("tbody tr")), len(page.each("th")), len(page.each("img"))) == (200, 40, 20)
    [text] = page.each("body")
    for left_out in ("4,800 of 5,000 rows and 5 of 45 columns", "[100,000 char", "[1,000,000 char", "and 6 more"):
        assert left_out in text
    assert page.each("li")[0].startswith("giant.png")
    assert (tmp_path / "report.html").stat().st_size < 400_000


class Summary(BaseModel):
    total: float
    rows: list[dict[str, int]]


@pytest.mark.parametrize(
    ("code", "output_type", "shown"),
    [
        ("0.1 + 0.2", None, ["0.3"]),
        ("1e6 / 8", None, ["125,000.0"]),
        ("pd.DataFrame({'id': [123456], 'sum': [-12345.5]})", None, ["id", "sum", "123456", "-12,345.5"]),
        ("result = False", bool, ["False"]),
        ("print('only printed')", None, ["only printed"]),
        ("'two\\nlines'", None, ["two\nlines"]),
        ("[1, 2]", None, ["[1, 2]"]),
        ("{'a': 1, 2: 'b'}", None, ["key", "value", "a", "1", "2", "b"]),
        ("[{'id': 2**53 + 1}, {'id': None}]", None, ["id", "9007199254740993", ""]),
        ("result = {'total': 3, 'rows': [{'n': 1}]}", Summary, ["total", "3.0", "rows", "n", "1"]),
        ("df[df.fare > 9]", None, ["city", "fare", "No rows."]),
        ("df.fare.head(1), 7", None, ["1", "fare", "1", "2", "7"]),
        ("df.groupby('city').agg({'fare': ['max']}).head(1)", None, ["city", "fare max", "Lima", "2"]),
        ("from PIL import Image\nImage.new('RGB', (4, 4))", None, ["The answer"]),
        (CHART, None, ["Figure 1"]),
        (f"{CHART}\nplt.hist([1, 2])", None, ["Figure 1"]),
        ("10**5000", None, ["This int is too long to write out."]),
        ("[0] * 1200", None, [json.dumps([0] * 200, indent=2), "Left out: 1,000 of 1,200 rows."]),
        ("import numpy\nnumpy.ones(2000, int)", None, [f"[1 1 1 ... 1 1 1]\n\n{ARRAY_NOTE}"]),
    ],
)
def test_each_kind_of_answer(show, df, code, output_type, shown):
    page = show(answered(code, output_type=output_type, symbols={"df": df}))
    assert page.each("h3, th, td, p, samp, img", "node.alt ?? node.textContent") == shown


def test_a_figure_that_was_saved_and_left_open_shows_once(show):
    page = show(answered(f"{CHART}\nplt.savefig('trend.png')"))
    assert page.each("img", "[node.alt, node.checkVisibility()]") == [["Figure 1. Trend", True]]


def test_code_that_kept_failing(show):
    with pytest.raises(CodeFailed) as failed:
        answered("print('looked')", "1 / 0", output_type=int, fix_iterations=0, fix_retries=0)
    page = show(failed.value.result)
    assert page.each("h1, h2") == ["How much?", "No answer"]
    assert page.each("summary") == ["Last code", "Failed attempts (1)", "Looks at the data (1)"]


@pytest.mark.parametrize(
    ("ending", "calls", "said"),
    [(ModelError("It is down."), 9, "It is down."), ("raise NoAnswer('No tips.')", 9, "No tips."), ("", 1, "limit")],
)
def test_a_run_that_something_else_ended(show, ending, calls, said):
    page = show(CodeAgent(writes("1 / 0", ending), limits=Limits(model_calls=calls)).run("Tips?"))
    assert said in page.each(".failure")[0]
    assert "1 / 0" in page.each("details")[0]


def test_code_that_was_not_run_says_so(show):
    assert show(answered("result = 1", auto_evaluate=False)).each("h2, summary") == ["Code, not run"]


def test_no_file_is_overwritten(tmp_path):
    (path := tmp_path / "mine.html").write_text("mine")
    with pytest.raises(InputError, match="never overwritten"):
        answered("1").save_report(path)
    assert path.read_text() == "mine"


def test_a_notebooks_styles_are_left_alone(tab, tmp_path, df):
    host = "<!doctype html><div id=host><h1>a</h1><pre><code class=string>b</code></pre><table><td class=numeric>c"
    styles = "(all => [...all].map(name => all.getPropertyValue(name)).join())(getComputedStyle(node))"
    seen = []
    for output in ("", answered("df", symbols={"df": df})._repr_html_()):
        path = tmp_path / f"{len(seen)}.html"
        path.write_text(f'{host}</table></div><div style="height: 99px; overflow: hidden">{output}</div>')
        seen.append(tab.open(path).each("html, body, #host, #host *", styles))
    assert seen[0] == seen[1]
    assert tab.each(".codeagent-report th", "getComputedStyle(node).textAlign") == ["left", "right"]
