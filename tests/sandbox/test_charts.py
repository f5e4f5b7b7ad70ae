import io

import pytest
from PIL import Image

from codeagent.sandbox import LandlockRuntime
from tests.support.runtimes import run

START = """
import io, tempfile, pandas as pd, matplotlib.pyplot as plt
from matplotlib.figure import Figure
df = pd.DataFrame({"k": list("abab"), "x": [1, 2, 3, 4], "y": [4.0, 1, 3, 2]})
plt.rcParams["figure.figsize"] = 2, 2
def draw(colour, on=plt): return on.bar([0], [1], color=colour)
"""
COLOURS = {"r": (255, 0, 0), "b": (0, 0, 255)}


def colours(done):
    """For each picture, which of red and blue it holds."""
    assert done.error is None, done.error.traceback
    pictures = [Image.open(io.BytesIO(each.data)).convert("RGB") for each in done.artifacts]
    found = [{colour for _, colour in picture.getcolors(2**24)} for picture in pictures]
    return ["".join(name for name, colour in COLOURS.items() if colour in each) for each in found]


def names(done):
    assert done.error is None, done.error.traceback
    return [each.name for each in done.artifacts]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("draw('r'); plt.show(); draw('b'); plt.show()", ["r", "b"]),
        ("draw('r'); plt.show(); draw('b')", ["r", "b"]),
        ("draw('r'); plt.show(block=False); plt.close()", ["r"]),
        ("draw('r'); plt.show(); plt.clf(); plt.title('Stray'); plt.gcf()", ["r"]),
        ("draw('r'); plt.figure(); draw('b'); plt.show(); plt.show()", ["r", "b"]),
        ("draw('r'); fig = plt.gcf(); fig.show(); plt.show(); fig", ["r"]),
        ("draw('r'); plt.gcf().show(); draw('b')", ["r", "b"]),
        ("draw('r'); plt.close(); draw('b')", ["b"]),
        ("ax = plt.gca()\nfor c in 'rb': ax.clear(); draw(c, ax); plt.show()", ["r", "b"]),
        ("draw('r'); plt.show(); plt.savefig('a.png')", ["r"]),
        ("for c in 'rb': draw(c); plt.savefig('a.png'); plt.show()", ["b", "r"]),
        ("for c in 'rb': draw(c); plt.savefig(f'{c}.png'); plt.clf()", ["b", "r"]),
        ("draw('r'); plt.savefig(tempfile.mkstemp('.png')[1]); plt.close()", ["r"]),
        ("draw('r'); plt.savefig(tempfile.mkstemp('.png')[1]); plt.show()", ["r"]),
        ("draw('r'); plt.savefig(tempfile.mkstemp('.png')[1]); plt.savefig('a.png'); plt.close()", ["r"]),
        ("draw('r'); plt.savefig(tempfile.mkstemp('.png')[1], bbox_inches='tight')", ["r"]),
        ("def f(): draw('r', Figure().subplots())\nf()", ["r"]),
        ("fig = Figure(); draw('r', fig.subplots()); fig.show(); fig", ["r"]),
        ("fig = Figure(); draw('r', fig.subplots()); fig.savefig('a.png'); fig", ["r"]),
        ("fig = Figure(); draw('r', fig.subplots()); fig.savefig(io.BytesIO()); {'chart': fig}", ["r"]),
        ("ax = plt.figure().subfigures(1, 2)[0].subplots(); draw('r', ax); plt.close(); ax", ["r"]),
        ("ax = df.plot.bar(y='x', color='r'); plt.close(); ax", ["r"]),
        ("axes = df.plot.bar(subplots=True, color=['r', 'b']); plt.close(); axes", ["rb"]),
    ],
)
def test_each_chart_comes_once_and_alone(runtime, code, expected):
    with runtime.open() as sandbox:
        assert colours(sandbox.run(START + code)) == expected
        assert colours(sandbox.run("plt.show()")) == []
        assert colours(sandbox.run("draw('b')")) == ["b"]


def test_a_chart_of_an_earlier_step_can_be_changed_saved_or_given_again(runtime):
    with runtime.open() as sandbox:
        assert names(sandbox.run(START + "fig, ax = plt.subplots(); draw('r', ax)")) == ["figure-1.png"]
        assert names(sandbox.run("fig")) == ["figure-1.png"]
        assert colours(sandbox.run("plt.savefig('a.png')")) == ["r"]
        assert colours(sandbox.run("ax.bar([1], [1], color='b'); fig.canvas.draw()")) == ["rb"]
        assert colours(sandbox.run("plt.sca(ax); plt.title('Both'); plt.show()")) == ["rb"]


def test_a_fork_knows_which_charts_have_come(runtime):
    with runtime.open() as sandbox:
        sandbox.run(START + "fig = plt.figure(); draw('r'); plt.savefig('a.png'); plt.figure(); draw('r')")
        with sandbox.fork() as other:
            assert names(other.run("fig")) == []
            done = other.run("draw('b')")
            assert (names(done), colours(done)) == (["figure-2.png"], ["b"])


def test_a_chart_that_cannot_be_drawn_fails_one_step(runtime):
    with runtime.open() as sandbox:
        failed = sandbox.run(START + "draw('r'); plt.show(); draw('b'); plt.title(r'$\\nosuch$')")
        assert (failed.error.type, len(failed.artifacts)) == ("ValueError", 1)
        assert colours(sandbox.run("draw('b')")) == ["b"]


@pytest.mark.parametrize(
    "code",
    [
        "sns.catplot(df, x='k', y='x', kind='bar', color='r', saturation=1, height=2)",
        "grid = sns.jointplot(df, x='x', y='y', color='r', height=2); plt.close(); grid",
        "plot",
        "plot.show()",
        "plot.show(); plot",
        "plot.plot()",
        "plot.save('a.png')",
    ],
)
def test_seaborn(runtime, code):
    start = "import seaborn as sns, seaborn.objects as so\nplot = so.Plot(df, 'x', 'y').add(so.Dot(color='red'))\n"
    assert colours(run(runtime, START + start + code)) == ["r"]


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("fig.show()", "figure-1.html"),
        ("fig.show(renderer='browser'); [fig]", "figure-1.html"),
        ("fig", "figure-1.html"),
        ("fig.write_html('a.html'); fig.show()", "a.html"),
        ("import tempfile; fig.write_html(tempfile.mkstemp('.html')[1])", "figure-1.html"),
    ],
)
def test_plotly_gives_a_page_that_holds_its_scripts(runtime, code, name):
    done = run(runtime, f"import plotly.express as px\nfig = px.bar(x=['north'], y=[1])\n{code}")
    assert (names(done), done.stdout, done.artifacts[0].media_type) == ([name], "", "text/html")
    page = done.artifacts[0].data
    assert b"north" in page and len(page) > 10**6 and b'src="https://cdn.plot.ly' not in page


def test_plotly_says_what_to_write_for_an_image(runtime):
    error = run(runtime, "import plotly.express as px\npx.bar(x=[1], y=[1]).write_image('a.png')").error
    assert "Call fig.show()" in error.traceback


def test_altair_says_what_to_write(runtime):
    with runtime.open() as sandbox:
        sandbox.run(START + "import altair as alt\nchart = alt.Chart(df).mark_bar().encode(x='k', y='x')")
        for code in ("chart", "chart.show()", "chart.display()", "[chart | chart]", "chart.save('a.png')"):
            assert "Draw it with matplotlib" in sandbox.run(code).error.traceback
        assert names(sandbox.run("chart.save('chart.html'); chart")) == ["chart.html"]
        assert sandbox.run("chart.save('chart.html'); chart.mark_line()").error.type == "ChartNotShown"


@pytest.mark.parametrize("style", ["", "import seaborn; seaborn.set_theme()", "plt.rc('font', family='SimHei')"])
def test_cjk_text_is_drawn_with_an_installed_font(runtime, style):
    done = run(runtime, f"{START}{style}\nplt.bar(['北京', 'とうきょう', '서울'], [1, 2, 3]); plt.title('销售额')")
    assert names(done) == ["figure-1.png"] and "Glyph" not in done.stdout


def test_a_character_that_no_font_has_is_still_warned_of():
    with LandlockRuntime() as runtime:
        done = run(runtime, START + "draw('r'); plt.title('\\U0010fff0')")
    assert "Glyph" in done.stdout and done.stdout_alone == ""


def test_every_runtime_tells_standard_error_from_output(runtime):
    with runtime.open() as sandbox:
        done = sandbox.run("import sys\nprint('a')\nprint('é' * 40_000, file=sys.stderr)\nprint('b')")
        assert (done.stdout, done.stdout_alone) == (f"a\n{'é' * 40_000}\nb\n", "a\nb\n")
        done = sandbox.run("sys.stdout.buffer.write(b'\\xfea\\xff')")
        assert (done.stdout, done.stdout_alone) == ("\ufffda\ufffd", None)
