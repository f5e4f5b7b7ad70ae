import os
import subprocess
import sys
from pathlib import Path

from codeagent import Analyst
from tests.support.cli import coding_server
from tests.support.code import writes

EXAMPLES = Path(__file__).parents[3] / "examples"
FIGURES = """result = {
    "rides": len(df),
    "revenue": df.price.sum(),
    "busiest_city": df.city.mode()[0],
    "electric_share": (df.vehicle == "electric").mean(),
}"""
CODE_FOR = {
    "paid in cash": "(df.payment == 'cash').sum()",
    "in Porto": "df[df.city == 'Porto'].price.sum()",
    "most rides": "df.city.mode()[0]",
    "median distance": "df[df.vehicle == 'electric'].distance_km.median()",
    "each city": "df.city.value_counts().head(2).to_dict()",
}


def printed_by(name, server, folder, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, env=os.environ | server.env, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_report(tmp_path):
    with coding_server("result = df.groupby('city').price.agg(['count', 'sum'])\nresult.plot.bar()") as server:
        assert "492.23" in printed_by("analyst_report.py", server, tmp_path)
    [page] = tmp_path.glob("revenue-*.html")
    assert ">492.23</td>" in page.read_text() and "data:image/png" in page.read_text()


def test_next_month_needs_no_model(tmp_path):
    (tmp_path / "april.csv").write_text("city,vehicle,price\nFaro,electric,2.5\nFaro,standard,4\n")
    with coding_server(FIGURES) as server:
        assert printed_by("analyst_monthly.py", server, tmp_path).startswith("120 rides brought in 1,465.30.\nLisbon")
        april = printed_by("analyst_monthly.py", server, tmp_path, "april.csv")
    assert april == "2 rides brought in 6.50.\nFaro was the busiest city, and 50% of rides were electric.\n"
    assert len(server.requests) == 1


def test_choosing_a_model(tmp_path):
    def reply(request):
        [code] = [code for words, code in CODE_FOR.items() if words in request.body["messages"][-1]["content"]]
        return f"```python\nresult = {code}\n```"

    with coding_server(reply) as server:
        printed = printed_by("analyst_choose_model.py", server, tmp_path)
    assert printed.startswith("compatible:test: 4 right, 1 wrong, 0 failed")
    assert "got {'Lisbon': 62, 'Porto': 37}" in printed


def test_a_replaced_analyst_does_not_read_its_files_again(tmp_path):
    (path := tmp_path / "rides.csv").write_text("price\n4\n6\n")
    analyst = Analyst(path, model=writes("result = df.price.sum()"), prompt="Be exact.")
    path.unlink()
    assert analyst.replace(output_type=int).answer("Total?").value == 10
