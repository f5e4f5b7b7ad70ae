import json

from benchmarks import dabench
from codeagent.learning import read_cases
from tests.support.cases import needs_cases
from tests.support.model_server import ModelServer

pytestmark = needs_cases


def test_every_adapted_question_is_a_sound_case(tmp_path):
    (file := tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, dabench.adapted())))
    cases = read_cases(file, dabench.TABLES)
    assert len(cases) == 219
    assert (cases[0].type, cases[0].accepts(34.65), cases[0].accepts(34.646)) == ("float", True, False)


def test_both_agents_can_score(monkeypatch, capsys, tmp_path):
    first = dabench.adapted()[:1]
    monkeypatch.setattr(dabench, "adapted", lambda: first)
    mean = 'round(df["Fare"].mean(), 2)'
    with ModelServer(f"```python\nresult = {mean}\n```", f"<code>\nfinal_answer(str({mean}))\n</code>") as server:
        monkeypatch.setenv("CODEAGENT_BASE_URL", f"{server.url}/v1")
        for agent in ("codeagent", "smolagents", "codeagent"):  # The last run finds its score, and asks nothing.
            dabench.main([agent, "--model", "compatible:test", "--results", str(tmp_path)])
    *_, ours, theirs = capsys.readouterr().out.splitlines()
    assert "codeagent | 1 right, 0 wrong, 0 failed; 120 tokens" in ours
    assert "smolagents | 1 right, 0 wrong, 0 failed; 120 tokens" in theirs
