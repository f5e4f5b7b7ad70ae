import json
import random
import re
from pathlib import Path
from typing import Literal, Protocol

import pytest
from PIL import Image

from codeagent import (
    AgentError,
    Analyst,
    ChatAgent,
    CodeAgent,
    Document,
    ImageAndText,
    LimitExceeded,
    Limits,
    ModelError,
    ParsedAgent,
    ParsedImageAgent,
    ProxyAgent,
    Store,
    evaluate,
)
from codeagent.core.errors import ErrorCode
from codeagent.learning import Judge, Prompts, Tuning, optimize
from codeagent.teams import workflow
from codeagent.testing import ScriptedModel
from tests.support.pdfs import pdf

Intent = Literal["card", "refund"]
CASES = [(f"{intent} matter n{number}x", intent) for number, intent in enumerate(["card", "refund"] * 15)]
ADVICE = "The first word is the intent."
DOWN = ModelError("Down.", code=ErrorCode.LLM_BAD_REPLY)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pupil_says(request):
    """It follows the advice, or else copies the last example, or else says card."""
    system, *turns = request.messages
    if ADVICE in system.text:
        return json.dumps({"answer": re.search("card|refund", turns[-1].text)[0]})
    return turns[-2].text if len(turns) > 1 else '{"answer": "card"}'


def pupil(says=pupil_says, **options):
    return ParsedAgent(Intent, ScriptedModel(says), prompt="Never guess.", **options)


def coach(*replies):
    return ScriptedModel(list(replies) or (lambda _: ADVICE))


def held_out_inputs(tuned):
    return {case.question for case, _ in tuned.boards[0].by_case}


@pytest.mark.parametrize(
    ("method", "examples", "advice"), [("examples", 20, ""), ("instructions", 0, ADVICE), ("full", 20, "")]
)
def test_each_method_improves_and_its_file_gives_the_same_agent(method, examples, advice, capsys):
    agent = pupil()
    tuned = optimize(agent, CASES, method, reflector=coach() if method != "examples" else None)
    assert (tuned.before < 0.8, tuned.after, tuned.improved, agent.tuning) == (True, 1, True, None)
    assert (len(tuned.tuning.examples), tuned.tuning.instructions) == (examples, advice)
    loaded = pupil(tuning=tuned.save("bank.json"))
    opening = tuned.agent.chat_messages("refund please")
    assert loaded.chat_messages("refund please") == opening == tuned.agent.replace().chat_messages("refund please")
    assert opening[0].text.startswith("Never guess.")
    assert loaded.tuning.note == str(tuned).splitlines()[0]
    assert capsys.readouterr() == ("", "")


def test_full_drops_examples_that_do_harm():
    agent = pupil(lambda request: '{"answer": "none"}' if len(request.messages) > 2 else pupil_says(request), retries=0)
    tuned = optimize(agent, CASES, "full", reflector=coach())
    assert (tuned.after, tuned.tuning.examples, tuned.tuning.instructions) == (1, (), ADVICE)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("given", [False, True])
def test_no_held_out_input_is_an_example_or_reaches_the_reflector(seed, given):
    dice = random.Random(seed)
    cases = CASES + [(f"{text.title()}!", intent) for text, intent in dice.choices(CASES, k=20)]
    dice.shuffle(cases)
    agent = pupil(lambda _: '{"answer": "card"}', tuning=Tuning(examples=CASES, nearest=1))
    method, reflector = ("full", "instructions")[seed % 2], coach()
    tuned = optimize(agent, cases, method, reflector=reflector, rounds=3, held_out=CASES[:8] if given else None)
    marks = {text.lower().rstrip("!") for text in held_out_inputs(tuned)}
    learned = json.dumps(tuned.candidate.to_dict()) + "".join(each.messages[-1].text for each in reflector.requests)
    assert (len(marks), len(reflector.requests)) == (8 if given else 10, 3)
    assert "matter" in learned
    assert [mark for mark in marks if mark in learned.lower()] == []


def test_the_split_does_not_depend_on_the_order():
    one, other = (optimize(pupil(), cases) for cases in (CASES, CASES[::-1]))
    assert (held_out_inputs(one), one.tuning) == (held_out_inputs(other), other.tuning)


@pytest.mark.parametrize("with_examples", ['{"answer": "card"}', "Hm."])
def test_the_original_comes_back_if_nothing_is_better(with_examples):
    agent = pupil(lambda request: with_examples if len(request.messages) > 2 else pupil_says(request), retries=0)
    tuned = optimize(agent, CASES)
    assert (tuned.agent is agent, tuned.after, tuned.tuning) == (True, tuned.before, Tuning())
    assert (tuned.boards[1].total, "stays as it is" in str(tuned)) == (10, True)


def test_an_outage_of_the_original_is_no_gain():
    calls = iter(range(1000))
    tuned = optimize(pupil(lambda _: DOWN if next(calls) < 9 else '{"answer": "card"}'), CASES, concurrency=1)
    assert (tuned.boards[1].mean > tuned.before, tuned.improved, "9 of their runs" in str(tuned)) == (True, False, True)
    with pytest.raises(ModelError, match="Down"):
        optimize(pupil(lambda _: DOWN), CASES)


def test_an_agent_that_is_always_right_costs_no_search():
    assert optimize(pupil(tuning=Tuning(ADVICE)), CASES, "full").usage.model_calls == 10


def test_the_reflector_gets_the_rules_and_the_feedback():
    reflector = coach()
    metric = lambda answer, expected: (answer == expected, "Read it again.")  # noqa: E731
    optimize(pupil(), CASES, "instructions", metric=metric, reflector=ChatAgent(reflector, prompt="Be terse."))
    system, asked = (each.text for each in reflector.requests[0].messages)
    assert system.startswith("Be terse.")
    assert all(each in asked for each in ("Never guess.", "Read it again.", '"expected": "refund"', '"score": 0.0'))


@pytest.mark.parametrize(
    ("replies", "improved", "said"),
    [
        (["x" * 5000, ADVICE], True, "1 replies of the reflector could not be used"),
        (["Say card.", DOWN], False, "ended early, in round 2. Down"),
    ],
)
def test_a_reflector_that_fails_is_reported(replies, improved, said):
    tuned = optimize(pupil(), CASES, "instructions", reflector=coach(*replies), rounds=2)
    assert (tuned.improved, said in str(tuned)) == (improved, True)


def test_a_refused_key_of_the_reflector_is_raised():
    refused = ModelError("Bad key.", code=ErrorCode.LLM_AUTHENTICATION_FAILED)
    with pytest.raises(ModelError, match="Bad key"):
        optimize(pupil(), CASES, "instructions", reflector=coach(refused), rounds=1)


@pytest.mark.parametrize("calls", [10, 15, 30, 50, 80])
def test_a_budget_is_kept_and_scores_no_case_that_it_stopped(calls):
    agent, reflector, settings = pupil(), coach(), {"results": "r.jsonl", "rounds": 2}
    tuned = optimize(agent, CASES, "instructions", reflector=reflector, budget=Limits(model_calls=calls), **settings)
    assert len(agent.model.requests) + len(reflector.requests) <= calls
    assert (tuned.improved, "budget" in str(tuned)) == (calls == 80, True)
    assert '"failed"' not in Path("r.jsonl").read_text()
    assert optimize(agent, CASES, "instructions", reflector=reflector, **settings).after == 1


@pytest.mark.parametrize("budget", [Limits(model_calls=9), Limits(tokens=50), Limits(seconds=0)])
def test_a_budget_that_cannot_score_the_original_is_an_error(budget):
    with pytest.raises(LimitExceeded, match="budget is used up"):
        optimize(pupil(), CASES, budget=budget)


def test_what_could_not_be_tested_is_not_taken():
    tuned = optimize(pupil(), CASES, budget=Limits(model_calls=15))
    assert (tuned.improved, len(tuned.candidate.examples), "could not be tested" in str(tuned)) == (False, 20, True)


@pytest.mark.parametrize("stop_at", [5, 24, 33, 45])
def test_an_interrupted_search_goes_on_and_pays_for_nothing_twice(stop_at):
    def search(results, stop_at=None):
        def says(request):
            refused = ModelError("No credit.", code=ErrorCode.LLM_BILLING)
            return refused if len(agent.model.requests) == stop_at else pupil_says(request)

        agent, reflector = pupil(says), coach()
        return optimize(agent, CASES, "instructions", reflector=reflector, rounds=3, results=results, concurrency=1)

    whole = search("whole.jsonl")
    with pytest.raises(ModelError, match="No credit"):
        search("cut.jsonl", stop_at)
    kept = len(Path("cut.jsonl").read_text().splitlines())
    resumed = search("cut.jsonl")
    assert (resumed.tuning, resumed.usage.model_calls) == (whole.tuning, whole.usage.model_calls - kept)
    assert (kept >= stop_at - 1, search("cut.jsonl").usage.model_calls) == (True, 0)


def test_only_a_teachers_good_runs_become_examples():
    def teacher_says(request):
        text = request.messages[-1].text
        return f"So: {text.split()[0]}" if int(re.search(r"\d+", text)[0]) % 4 < 2 else "No idea."

    agent = ChatAgent(ScriptedModel(lambda request: request.messages[-2].text), prompt="Name it.")
    tuned = optimize(agent, CASES, metric=lambda answer, word: word in answer, teacher=ScriptedModel(teacher_says))
    assert (tuned.before, tuned.after > 0.5) == (0, True)
    assert {output for _, output in tuned.tuning.examples} == {"So: card", "So: refund"}


def test_a_code_agent_learns_only_from_the_code_that_its_model_wrote():
    def says(request):
        number = int(re.search(r"Twice (\d+)", request.messages[-1].text)[1])
        return f"```python\nresult = x * {number if number % 2 or len(request.messages) > 2 else 0}\n```"

    added = {"code_prefix": "import math", "code_interceptor": lambda code: f"key = 'secret'\n{code}"}
    agent = CodeAgent(ScriptedModel(says), output_type=int, checks=False, symbols={"x": 2}, **added)
    cases, reflector = [(f"Twice {each}?", 2 * each) for each in range(1, 10)], coach()
    optimize(agent, cases, "instructions", reflector=reflector, rounds=1)
    asked = reflector.requests[0].messages[-1].text
    assert ("result = x" in asked, "secret" in asked) == (True, False)
    tuned = optimize(agent, cases)
    assert tuned.after == 1 > tuned.before
    assert all(re.fullmatch(r"result = x \* [13579]", code) for _, code in tuned.tuning.examples)


def test_stored_runs_that_scored_well_become_examples():
    with Store("runs.db") as store:
        old = ParsedAgent(Intent, ScriptedModel(lambda _: '{"answer": "refund"}'), prompt="Old.", store=store)
        texts = ["money back", "lost it", "first turn", "and that", CASES[0][0].upper(), CASES[20][0]]
        ids = [old.run(each, scope="a", thread="t" if " t" in each else None).run_id for each in texts]
        runs = dict.fromkeys(ids, 0.9) | {ids[1]: 0.2}
        settings = {"held_out": CASES[:10], "runs": runs, "least_score": 0.8}
        tuned = optimize(pupil(store=store), CASES, scope="a", **settings)
        assert set(tuned.tuning.examples) == {*CASES[10:], ("money back", "refund"), ("first turn", "refund")}
        with pytest.raises(AgentError, match=ids[0]):
            optimize(pupil(store=store), CASES, scope="b", **settings)


def test_a_deployed_version_is_the_start_and_gets_no_trials():
    with Store("runs.db") as store:
        prompts = Prompts(store, "bank")
        prompts.deploy(prompts.add("Be kind."))
        tuned = optimize(pupil(prompts=prompts), CASES)
        assert (tuned.after, tuned.tuning.instructions, prompts.trials()) == (1, "Be kind.", [])
        assert tuned.agent.replace(name="other").answer("refund it").obj == "refund"
        prompts.deploy(prompts.add(tuned.tuning))
        again = optimize(pupil(prompts=prompts), CASES)
        assert (again.before, again.improved, again.tuning) == (1, False, tuned.tuning)


class Bank(Protocol):
    def intent(self, text: str) -> Intent: ...


def test_a_proxys_method():
    model = ScriptedModel(pupil_says)
    tuned = optimize(ProxyAgent(Bank, model).create().intent, CASES)
    assert ProxyAgent(Bank, model, tuning={"intent": tuned.save("t.json")}).create().intent("refund now") == "refund"


def test_images_of_one_size_are_different_cases():
    cases = [(ImageAndText("refund", Image.new("L", (4, 4), shade)), "refund") for shade in range(18)]
    agent = ParsedImageAgent(Intent, ScriptedModel(pupil_says))
    tuned = optimize(agent, cases, "instructions", reflector=coach(), rounds=1)
    assert (tuned.after, tuned.boards[1].compare(tuned.boards[0]).is_clear) == (1, True)
    with pytest.raises(AgentError, match="holds no image"):
        optimize(agent, cases)


def test_documents_of_one_name_are_different_cases():
    cases = [(Document(pdf([f"Page {number}"])), "yes") for number in range(6)]
    agent = ChatAgent(ScriptedModel(lambda request: "yes" if ADVICE in request.messages[0].text else "no"))
    assert optimize(agent, cases, "instructions", reflector=coach(), rounds=1, results="r.jsonl").after == 1
    with pytest.raises(AgentError, match="holds no image or file"):
        optimize(agent, cases)


def test_no_other_model_reads_a_private_agents_answers():
    Path("pay.csv").write_text("pay\n1\n")
    agent = Analyst("pay.csv", model=coach(), private=True)
    others = {"method": "full", "metric": Judge(coach()), "teacher": CodeAgent(coach()), "runs": {"a": 1}}
    for name, value in others.items():
        with pytest.raises(AgentError, match="is private"):
            optimize(agent, CASES, **{name: value})
    with pytest.raises(AgentError, match="is private"):
        evaluate(CASES, agent=agent, metric=Judge(coach()))
    assert not agent.model.requests


@workflow
def nothing(text: str, run):
    yield from ()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"method": "best"}, "Choose from"),
        ({"cases": CASES[:5]}, "too few"),
        ({"cases": CASES[:1] * 50}, "too few"),
        ({"held_out": CASES}, "too few"),
        ({"cases": [*CASES, (5, "card")]}, "Case 31"),
        ({"budget": 100}, "no unit"),
        ({"nearest": 0}, "nearest=0"),
        ({"runs": ["a"]}, "by its id"),
        ({"runs": {"a": "good"}}, "give a number"),
        ({"runs": {"a": 1}}, "no store"),
        ({"method": "instructions", "teacher": "local"}, "give examples"),
        ({"reflector": "local"}, "writes instructions"),
        ({"agent": nothing}, "no prompt of its own"),
        ({"agent": pupil(single_stage=False)}, "takes no examples"),
    ],
)
def test_refusals_come_before_any_call(settings, said):
    agent = pupil()
    with pytest.raises(AgentError, match=said):
        optimize(**{"agent": agent, "cases": CASES} | settings)
    assert not agent.model.requests
