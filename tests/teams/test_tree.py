import json
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent import ConfigurationError, ModelError, Store, tool
from codeagent.core.events import Backtracked, ThoughtScored
from codeagent.teams import NotSolved, TreeOfThought
from codeagent.testing import ScriptedModel
from tests.support.teams import game_of_24

STRATEGIES = ["beam", "best_first", "dfs"]


def proposing(children):
    """A model that continues the latest step that it is shown. The key "" is the start."""

    def reply(request):
        asked = request.messages[-1].text
        return json.dumps(children[max(children, key=lambda step: asked.rfind(f". {step}\n"))])

    return ScriptedModel(reply)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("numbers", ["4 9 10 13", "3 3 8 8", "1 5 5 5"])
def test_the_game_of_24(strategy, numbers):
    tree = game_of_24(strategy=strategy).answer(f"Numbers: {numbers}")
    left = list(map(Fraction, numbers.split()))
    for step in tree.best.steps:
        a, sign, b = step.split()[:3]
        a, b = left.pop(left.index(Fraction(a))), left.pop(left.index(Fraction(b)))
        left.append(a / b if sign == "/" else {"+": a + b, "-": a - b, "*": a * b}[sign])
    assert left == [24] and len(tree.thoughts) - 1 <= 400


def test_a_game_with_no_solution_is_refused():
    with pytest.raises(NotSolved, match="each way was pruned"):
        game_of_24().answer("Numbers: 1 1 1 1")


CHILDREN = {"": ["a", "b", "c"], "a": ["a1"], "b": ["b1"], "c": ["c1"], "a1": [], "b1": [], "c1": []}
SCORES = {"a": 0.9, "b": 0.8, "c": 0.3, "a1": 0.2, "b1": 0.5, "c1": 1.0}


@pytest.mark.parametrize(
    ("strategy", "order"),
    [("beam", ["a b", "b1 a1", "c"]), ("best_first", ["a", "b", "b1", "c"]), ("dfs", ["a", "a1", "b", "b1", "c"])],
)
def test_each_strategy_has_its_order_and_backtracks(driver, strategy, order):
    events = []
    agent = TreeOfThought(
        proposing(CHILDREN), strategy=strategy, score=lambda t: SCORES[t.text], on_event=events.append
    )
    tree = driver.answer(agent, "Go.")
    asked = iter(each.messages[-1].text.split("\n\n")[1].split()[-1] for each in agent.model.requests[1:])
    assert [{next(asked) for _ in level.split()} for level in order] == [set(level.split()) for level in order]
    assert tree.best.steps == ["c", "c1"] and str(tree).endswith("0.30 expanded: c\n  1.00 solved: c1")
    grown = {(each.number, each.parent) for each in events if isinstance(each, ThoughtScored)}
    assert grown == {(each.number, each.parent.number) for each in tree.thoughts[1:]}
    assert [each.numbers for each in events if isinstance(each, Backtracked)][-1] == (3,)


def test_without_backtracking_or_below_the_threshold_a_way_is_lost():
    for option in ({"backtrack": False}, {"prune_below": 0.4}):
        with pytest.raises(NotSolved):
            TreeOfThought(proposing(CHILDREN), score=lambda thought: SCORES[thought.text], **option).answer("Go.")


def test_a_search_that_is_cut_short_in_its_last_level_names_the_cap():
    with pytest.raises(NotSolved, match="max_nodes=2"):
        TreeOfThought(proposing(CHILDREN), score=lambda thought: 0.5, max_depth=1, max_nodes=2).answer("Go.")


def test_stop_at():
    agent = TreeOfThought(proposing(CHILDREN), score=lambda thought: SCORES[thought.text] / 2)
    assert agent.replace(stop_at=0.4).answer("Go.").answer == "a"
    assert agent.replace(stop_at=None).answer("Go.").answer == "c\nc1"


@settings(max_examples=30)
@given(st.sampled_from(STRATEGIES), *[st.integers(1, 4)] * 3, st.integers(1, 20), st.integers())
def test_no_cap_is_passed(strategy, branches, width, depth, nodes, seed):
    caps = {"branch_factor": branches, "beam_width": width, "max_depth": depth, "max_nodes": nodes}
    model = ScriptedModel(lambda request: '["a", "a", "b", "c", "d", "e"]')
    agent = TreeOfThought(model, strategy=strategy, score=lambda t: 0.2 + (t.number * seed) % 7 / 10, **caps)
    thoughts = agent.run("Go.").error.tree.thoughts
    assert len(thoughts) - 1 == min(nodes, sum(branches**level for level in range(1, depth + 1)))
    assert max(each.depth for each in thoughts) <= depth
    assert len({tuple(each.steps) for each in thoughts}) == len(thoughts)


def test_the_model_scores_and_a_bad_reply_ends_only_its_own_way(driver):
    def reply(request):
        asked = request.messages[1].text
        if "Propose" in asked:
            return '["x", "y", "z"]' if "None yet" in asked else '["end"]'
        ratings = {"2. end": "solved", "1. x": "wrong", "1. y": "junk", "1. z": "likely"}
        return json.dumps({"check": "", "rating": next(each for step, each in ratings.items() if step in asked)})

    tree = driver.answer(TreeOfThought(ScriptedModel(reply)), "Go.")
    assert [(each.status, bool(each.error)) for each in tree.thoughts[1:]] == [
        *[("pruned", False), ("pruned", True), ("expanded", False), ("solved", False)]
    ]


def test_a_scorer_may_be_async_and_may_refuse_but_must_give_a_score():
    async def score(thought):
        return float(thought.text)

    tree = TreeOfThought(ScriptedModel(['["one", "1"]']), score=score).answer("Go.")
    assert tree.answer == "1" and "could not convert" in tree.thoughts[1].error
    for bad in ("7", "nan"):
        with pytest.raises(ConfigurationError, match="not a number from 0 to 1"):
            TreeOfThought(ScriptedModel([f'["{bad}"]']), score=score).answer("Go.")


def step(text, code):
    return {"text": text, "code": code}


CODE = {
    "": [step("a", "xs.append('a')"), step("b", "xs.append('b')"), step("bad", "xs.append('bad')\n1 / 0")],
    "a": [step("a1", "xs.append(1)\nprint(xs)")],
    "b": [step("think", "")],
    "a1": [],
    "think": [step("b1", "print(xs + [double(2)])")],
}


@tool(side_effects=False)
def double(number: int) -> int:
    return 2 * number


def coding(model, **options):
    score = lambda thought: 1.0 if "4" in thought.output else 0.5  # noqa: E731
    return TreeOfThought(model, score=score, symbols={"xs": []}, tools=[double], **options)


def check_code(tree):
    named = {each.text: each for each in tree.thoughts}
    assert (named["a1"].output, tree.best.output) == ("['a', 1]", "['b', 4]")
    assert named["bad"].status == "pruned" and "ZeroDivisionError" in named["bad"].error


def test_code_sees_only_its_own_ancestors(runtime):
    check_code(coding(proposing(CODE), runtime=runtime).answer("Go."))


def test_a_thought_forks_its_parents_sandbox_and_runs_nothing_again(driver):
    kinds = []
    check_code(driver.answer(coding(proposing(CODE), interceptors=[lambda s: kinds.append(type(s.effect))]), "Go."))
    assert sum(kind.__name__ == "RunCode" for kind in kinds) == 5


def test_only_open_thoughts_keep_a_sandbox():
    held = []
    model = ScriptedModel(lambda request: json.dumps([step(each, "x = 1") for each in "abc"]))
    interceptor = lambda step: held.append(len(step.run.sandboxes.open))  # noqa: E731
    agent = TreeOfThought(model, symbols={}, score=lambda t: 0.5 * (t.text == "a"), interceptors=[interceptor])
    assert len(agent.run("Go.").error.tree.thoughts) == 16 and max(held) <= 4 + 2 * 3


def test_a_search_with_code_resumes_without_its_sandboxes(tmp_path):
    good = proposing(CODE)
    failing = ScriptedModel(lambda r: ModelError("Down.") if ". think" in r.messages[-1].text else good._script(r))
    with Store(tmp_path / "runs.db") as store:
        failed = coding(failing, store=store).run("Go.")
        assert isinstance(failed.error, ModelError)
        check_code(coding(good, store=store).resume(failed.run_id).unwrap())
        assert len(good.requests) == 1
        check_code(coding(ScriptedModel([]), store=store).replay(failed.run_id).unwrap())


def test_a_batch_is_not_reused_for_another_scorer(tmp_path):
    with Store(tmp_path / "runs.db") as store:
        agent = TreeOfThought(proposing(CHILDREN), store=store)
        scorers = lambda thought: thought.text == "a", lambda thought: thought.text == "b"
        assert [agent.replace(score=each).run_many(["Go."], batch="x")[0].content.answer for each in scorers] == [
            "a",
            "b",
        ]


def test_no_thought_may_have_side_effects():
    model = ScriptedModel([])
    for options in ({"tools": [print]}, {"symbols": {"say": lambda: 1}}):
        with pytest.raises(ConfigurationError, match="side effects"):
            TreeOfThought(model, **options)
    with pytest.raises(ConfigurationError, match="side effects"):
        TreeOfThought(model, symbols={}).answer("Go.", symbols={"say": lambda: 1})


@pytest.mark.parametrize(
    "option", [{"strategy": "bfs"}, {"max_nodes": 0}, {"beam_width": 1.5}, {"stop_at": 24}, {"score": lambda: 1}]
)
def test_bad_settings(option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        TreeOfThought(ScriptedModel([]), **option)


def test_a_score_may_be_a_comparison_of_numpy_values():
    np = pytest.importorskip("numpy")
    search = TreeOfThought(ScriptedModel(['["3", "4"]']), score=lambda thought: np.int64(thought.text) == 4)
    assert search.answer("Two and two?").answer == "4"
