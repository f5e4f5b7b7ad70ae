"""Versions of a prompt: deploying, splitting, comparing and watching them."""

import json
import math
import pickle
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from codeagent import ChatAgent, ConfigurationError, InputError, Limits, ModelError, ParsedAgent, StoreError, evaluate
from codeagent.core.errors import ErrorCode
from codeagent.learning import Prompts, Tuning, sequential
from codeagent.memory import Memory
from codeagent.store import Store, tables
from codeagent.teams import workflow
from codeagent.testing import ScriptedModel, calls
from tests.support.cli import codeagent


def with_versions(store, *texts, **options):
    prompts = Prompts(store, "support", **options)
    for text in texts or ("One.", "Two."):
        prompts.add(text)
    return prompts


def echo(prompts, **options):
    """Answers with its system prompt."""
    return ChatAgent(ScriptedModel(lambda request: request.messages[0].text), prompt="Own.", prompts=prompts, **options)


def scored(prompts, means, runs, seed=0):
    dice, agent = random.Random(seed), echo(prompts)
    for number in range(runs):
        text = agent.answer("Hi", run_id=(id := f"{seed}-{number}"))
        prompts.score(id, dice.random() < means[text[-4:]])


@pytest.fixture
def memory():
    return Store(":memory:")


def test_runs_get_the_deployed_version_and_record_it(driver, store):
    prompts = with_versions(store)
    agent = echo(prompts, store=store)
    assert driver.answer(agent, "Hi", run_id="r0") == "Own."
    prompts.deploy(1), driver.call(prompts, "deploy", 2), prompts.deploy(2)
    assert driver.answer(agent, "Hi", run_id="r2") == "Own.\n\nTwo."
    driver.call(prompts, "score", "r2", 0.75)
    assert [(each.version, each.success, each.score) for each in map(prompts.trial, ("r0", "r2"))] == [
        (0, True, None),
        (2, True, 0.75),
    ]
    assert [each.score for each in store.runs()] == [0.75, None]
    assert [prompts.rollback().live, prompts.rollback().live] == [1, 0] and driver.answer(agent, "Hi") == "Own."
    with pytest.raises(InputError, match="nothing to roll back"):
        prompts.rollback()


def test_a_tuning_becomes_a_version_and_a_thread_keeps_the_whole_turn(memory):
    tuning = Tuning("Be kind.", [("A refund?", "Billing."), ("A crash!", "Support.")], nearest=1)
    prompts = Prompts(memory, "support")
    prompts.deploy(prompts.add(tuning, source="optimize"))
    assert [(each.number, each.tuning, each.source) for each in prompts.versions()] == [(1, tuning, "optimize")]
    model = ScriptedModel([calls(("floor", {})), "Billing."])

    def floor() -> int:
        return 3

    ChatAgent(model, tools=[floor], tuning=Tuning("Old."), prompts=prompts, store=memory).run("My refund", thread="t")
    assert [each.text for each in model.requests[0].messages] == ["Be kind.", "A refund?", "Billing.", "My refund"]
    assert [each.role for each in memory.messages("t")] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("failure", ["many", ModelError("Down.")])
@pytest.mark.parametrize("first", [0, 1])
def test_a_stored_run_keeps_its_version(store, failure, first):
    (prompts := with_versions(store)).deploy(first)
    agent = ParsedAgent(int, ScriptedModel([failure, "3", "4"]), retries=0, prompts=prompts, store=store)
    agent.run("Count.", run_id="r")
    assert prompts.trial("r").success is False
    prompts.deploy(2)
    assert agent.resume("r").content.obj == 3 and agent.model.requests[0] == agent.model.requests[1]
    assert agent.replay("r").messages[0] == agent.model.requests[0].messages[0]
    fork = agent.fork("r", 2)
    assert (prompts.trial("r").version, prompts.trial("r").success, fork.content.obj) == (first, True, 4)
    with pytest.raises(StoreError, match="has no run"):
        prompts.trial(fork.run_id)


def test_a_replay_never_takes_another_version_for_its_own(tmp_path):
    runs, kept = Store(tmp_path / "runs.db"), Store(tmp_path / "prompts.db")
    with_versions(kept).deploy(1)
    echo(Prompts(kept, "support"), store=runs).run("Hi", run_id="r")
    kept.delete_scope(None)
    assert "no version 1" in echo(Prompts(kept, "support"), store=runs).replay("r").error.message
    assert "another version 1" in echo(with_versions(kept, "New."), store=runs).replay("r").error.message


def test_a_workflow_s_run_has_one_version_throughout(memory):
    (prompts := with_versions(memory)).deploy(1)

    @workflow
    def twice(text, run):
        first = yield from echo(prompts).subflow(text, run)
        prompts.deploy(2)
        return first, (yield from echo(prompts).subflow(text, run))

    assert twice.answer("Hi", run_id="r") == ("Own.\n\nOne.",) * 2 and prompts.trial("r").success


def test_a_named_batch_is_run_again_for_another_version(memory):
    agent = echo(prompts := with_versions(memory), store=memory)
    agent.run_many(["Hi"], batch="b"), prompts.deploy(1)
    first, again = (agent.run_many(["Hi"], batch="b")[0] for _ in range(2))
    assert (first.content, first.reused, again.reused) == ("Own.\n\nOne.", False, True)


def test_an_evaluation_counts_in_no_test_and_is_made_again_for_another_version(memory, tmp_path):
    def outcome():
        board = evaluate([("Hi", "Own.")], agent=echo(prompts), results=tmp_path / "scores.jsonl")
        return board.reused

    prompts = with_versions(memory)
    assert (outcome(), outcome(), prompts.deploy(1).live, outcome(), prompts.trials()) == (0, 1, 1, 0, [])


def test_a_tenant_s_versions_are_its_own_and_go_with_it(store):
    (prompts := with_versions(store)).deploy(2)
    prompts.deploy(prompts.add("Acme.", scope="acme"), "acme")
    agent = echo(prompts, store=store, memory=Memory(store))
    answers = [agent.answer("Hi", scope=scope, thread="t", run_id="r") for scope in ("acme", "other", None)]
    assert answers == ["Own.\n\nAcme.", "Own.\n\nTwo.", "Own.\n\nTwo."]
    with pytest.raises(InputError, match="no version 2 in the scope 'acme'"):
        prompts.deploy(2, "acme")
    assert store.delete_scope("acme") and not store.delete_scope("acme")
    assert prompts.versions("acme") == prompts.history("acme") == store.threads(scope="acme") == []
    assert prompts.trial("r", "other").version == 2 and agent.answer("Hi", scope="acme") == "Own.\n\nTwo."
    store.delete_thread("t", scope="other"), store.delete_run("r")
    for scope in ("acme", "other", None):
        with pytest.raises(StoreError, match="has no run"):
            prompts.trial("r", scope)


def test_a_tenant_that_rolls_back_its_own_version_gets_the_application_s_again(memory):
    (prompts := with_versions(memory)).deploy(2)
    with pytest.raises(InputError, match="Deploy one of its own"):
        prompts.split(prompts.add("Acme.", scope="acme"), scope="acme")
    prompts.deploy(1, "acme"), prompts.rollback("acme")
    assert echo(prompts).answer("Hi", scope="acme") == "Own.\n\nTwo."


def test_deleting_a_scope_reaches_every_table():
    def is_reached(table):
        return "scope" in table.c or any(
            key.ondelete == "CASCADE" and not key.parent.nullable and is_reached(key.column.table)
            for key in table.foreign_keys
        )

    assert [name for name, table in tables.metadata.tables.items() if not is_reached(table)] == []


def test_a_deleted_version_leaves_the_file_and_its_number_is_not_used_again(tmp_path):
    prompts = with_versions(tmp_path / "s.db", "Swordfish.", "Two.", "Three.")
    prompts.deploy(1), prompts.deploy(2), prompts.delete(1), prompts.delete(3)
    assert not any(b"Swordfish" in each.read_bytes() for each in tmp_path.iterdir())
    with pytest.raises(InputError, match="in use"):
        prompts.delete(2)
    assert (prompts.add("Four."), prompts.rollback().live) == (4, 0)


def test_versions_that_are_added_at_once_get_numbers_of_their_own(store, store_url):
    with ThreadPoolExecutor(4) as pool, Store(store_url) as other:
        numbers = pool.map(lambda at: Prompts((store, other)[at % 2], "support").add("Hi."), range(12))
        assert sorted(numbers) == list(range(1, 13))


def test_a_key_stays_on_its_side_as_the_share_grows(memory):
    agent = echo(prompts := with_versions(memory, key=lambda ctx: ctx.context))

    def challenged(share):
        prompts.split(1, share)
        return {user for user in range(100) if "One." in agent.chat_messages("Hi", context=user)[0].text}

    few, many = challenged(0.2), challenged(0.6)
    assert few == challenged(0.2) and few < many and 10 <= len(few) <= 30 and 48 <= len(many) <= 72
    with memory.database.connect() as connection:
        assert connection.scalar(sa.select(sa.func.count()).select_from(tables.trials)) == 0


def test_an_ab_test_finds_the_better_version(store):
    prompts = with_versions(store)
    prompts.deploy(1), prompts.split(2)
    assert (prompts.compare().winner, prompts.compare().interval) == (None, (-1, 1))
    scored(prompts, {"One.": 0.2, "Two.": 0.9}, 80)
    prompts.deploy(2)
    test = prompts.compare()
    assert (test.winner, test.live) == (2, 1) and 0 < test.interval[0] < 0.7 < test.interval[1] and test.pairs > 30
    assert (prompts.compare("success").winner, prompts.compare("success").effect, prompts.alerts()) == (None, 0, [])


@pytest.mark.parametrize("best_first", [False, True])
def test_the_order_in_which_scores_arrive_changes_no_test(best_first):
    def outcome(order):
        (prompts := with_versions(Store(":memory:"))).split(1, 0.2)
        dice, agent = random.Random(0), echo(prompts)
        chances = {f"r{at}": 0.3 if agent.answer("Hi", run_id=f"r{at}") == "Own." else 0.9 for at in range(200)}
        scores = [(id, dice.random() < chance) for id, chance in chances.items()]
        for id, score in [*order(scores), *scores[:9]]:
            prompts.score(id, score)
        return prompts.compare()

    test = outcome(lambda scores: sorted(scores, key=lambda each: each[1], reverse=best_first))
    assert test == outcome(list) and test.winner == 1


def test_bad_hours_for_both_versions_roll_back_no_small_share(memory, monkeypatch):
    monkeypatch.setattr(sequential, "WINDOW", 40)
    (prompts := with_versions(memory)).split(1, 0.2, auto_rollback=True)
    agent = echo(prompts)
    for at in range(260):
        prompts.score(agent.run("Hi", run_id=f"r{at}").run_id, at >= 200)
    assert prompts.alerts() == []


def test_a_rollback_changes_the_version_though_the_one_between_is_deleted(memory):
    prompts = with_versions(memory)
    prompts.deploy(1), prompts.deploy(2), prompts.deploy(1), prompts.delete(2)
    assert prompts.rollback().live == 0


def test_two_busy_threads_decide_no_test_and_raise_no_alert(memory):
    (prompts := with_versions(memory)).split(1)
    agent = echo(prompts, store=memory)
    threads = {agent.chat_messages("Hi", thread=name)[0].text: name for name in "abcdefgh"}
    for _ in range(30):
        for text, thread in threads.items():
            prompts.score(agent.run("Hi", thread=thread).run_id, text == "Own.")
    assert (prompts.compare().pairs, prompts.compare().winner, prompts.alerts()) == (1, None, [])


@pytest.mark.parametrize("change", ["deploy", "split"])
def test_a_drop_in_score_is_rolled_back_once(store, change):
    prompts = with_versions(store, on_alert=(told := []).append)
    means = {"One.": 1, "Two.": 0}
    prompts.deploy(1), scored(prompts, means, 30)
    getattr(prompts, change)(2, auto_rollback=True), scored(prompts, means, 60, seed=1)
    assert [(each.version, each.baseline, each.before, each.after, each.rolled_back) for each in told] == [
        (2, 1, 1, 0, True)
    ]
    assert prompts.alerts() == told and str(prompts.deployed()) == "Runs get version 1."


def test_a_drop_in_success_alerts_but_an_outage_does_not(memory, caplog):
    def broken(alert):
        raise RuntimeError("No pager.")

    prompts = with_versions(memory, on_alert=broken)
    echo(prompts).run_many(["Hi"] * 30), prompts.deploy(1)
    outage = ModelError("Down.", code=ErrorCode.LLM_RATE_LIMITED, retryable=True, retry_after=10**6)
    ChatAgent(ScriptedModel([outage] * 30), prompts=prompts).run_many(["Hi"] * 30)
    bad_key = ModelError("Bad key.", code=ErrorCode.LLM_AUTHENTICATION_FAILED)
    assert prompts.trial(ChatAgent(ScriptedModel([bad_key]), prompts=prompts).run("Hi").run_id).success is None
    assert prompts.alerts() == []
    failed = echo(prompts, limits=Limits(model_calls=0)).run_many(["Hi"] * 30)
    assert {each.error.code for each in failed} == {"AGENT_MAX_ITERATIONS"} and prompts.deployed().live == 1
    assert [(each.metric, each.rolled_back) for each in prompts.alerts()] == [("success", False)]
    assert caplog.text.count("The success of 'support' has dropped to 0.00 with version 1, from 1.00 with") == 1


def test_a_version_that_gets_worse_by_itself_alerts_and_stays(memory):
    (prompts := with_versions(memory)).deploy(1, auto_rollback=True)
    scored(prompts, {"One.": 1}, 30), scored(prompts, {"One.": 0}, 30, seed=1)
    assert [(each.version, each.baseline) for each in prompts.alerts()] == [(1, 1)] and prompts.deployed().live == 1


def test_bad_input_is_refused(memory):
    prompts = with_versions(memory)
    echo(prompts).run("Hi", run_id="r")
    wrong = [("score", "r", each) for each in (-1, 5, math.nan, "1", None)]
    wrong += [("deploy", each) for each in (3, -1, "1", True, False, 10**30, None)]
    wrong += [("split", 1, each) for each in (0, 1.0, 50, math.nan)]
    for method, *arguments in [*wrong, ("split", 0), ("compare",), ("add", None), ("add", "x", ""), ("delete", 0)]:
        with pytest.raises(InputError):
            getattr(prompts, method)(*arguments)
    with pytest.raises(ConfigurationError, match="prompts=Prompts"):
        echo("Be brief.")
    assert "key= must give" in echo(Prompts(memory, "other", key=lambda _: object())).run("Hi").error.message
    assert prompts.history() == [] and len(prompts.versions()) == 2


def test_it_goes_to_another_process(tmp_path):
    (prompts := with_versions(tmp_path / "s.db", key=repr)).deploy(2)
    assert echo(copy := pickle.loads(pickle.dumps(prompts))).answer("Hi") == "Own.\n\nTwo." and copy.key is repr


def test_the_commands(tmp_path):
    def command(name, *arguments, code=0):
        ended = codeagent("prompts", name, "support", *arguments, "--store", tmp_path / "s.db")
        assert ended.code == code, ended.err
        return ended.out + ended.err

    (tmp_path / "one.txt").write_text("\ufeffOne.\x1b[2J\n", "utf-8")
    assert "no store at" in command("list", code=1) and "Cannot read" in command("add", tmp_path / "no.txt", code=2)
    (tmp_path / "empty.txt").touch()
    assert "is empty" in command("add", tmp_path / "empty.txt", code=2)
    assert command("add", tmp_path / "one.txt") == "Added version 1.\n"
    command("add", Tuning("Two.", [("Q", "A")]).save(tmp_path / "two.json"), "--source", "optimize")
    assert Tuning.from_dict(json.loads(command("show", 2))) == Tuning("Two.", [("Q", "A")])
    assert command("split", 2, "--share", 0.5) == "Runs get version 0, but 50% get version 2.\n"
    assert all(each in command("list") for each in ("one.txt", "optimize", "One.\\x1b"))
    scored(Prompts(tmp_path / "s.db", "support"), {"Own.": 1, "Two.": 0}, 60)
    assert "Scored run 0-1" in command("score", "0-1", 0.5) and "not a score" in command("score", "0-1", 7, code=2)
    assert command("runs", "--limit", 1).split()[4:7:2] == ["0-59", "yes"]
    assert "The store has support." in codeagent("prompts", "deploy", "suport", 0, "--store", tmp_path / "s.db").err
    assert command("compare").startswith("Version 0 wins on score.")
    assert json.loads(command("compare", "--metric", "success", "--json"))["winner"] is None
    assert command("rollback") == "Runs get version 0.\n" and "has dropped" in command("history")
    assert command("list", "--scope", "acme").endswith("Runs get the application's version.\n")
    command("deploy", 1), command("delete", 2)
    assert [each["number"] for each in json.loads(command("list", "--json"))["versions"]] == [1]
    assert [each["action"] for each in json.loads(command("history", "--json"))][-1] == "deploy"


# The statistics.


def test_for_wins_and_losses_the_test_is_the_beta_mixture():
    def log_beta(a, b):
        return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)

    for wins in range(60):
        for losses in range(0, 60, 3):
            growth = (wins + losses) * math.log(2) + log_beta(10 + wins, 10 + losses) - log_beta(10, 10)
            if abs(growth - math.log(20)) > 0.01:
                assert sequential.rules_out({1: wins, -1: losses, 0: 5}, 0) == (growth > math.log(20))


def test_the_interval_holds_the_mean_and_agrees_with_the_test():
    dice = random.Random(0)
    for _ in range(300):
        counts = Counter({each: dice.randrange(dice.choice([2, 40, 4000])) for each in (-1, -0.25, 0, 0.5, 1)})
        mean, (low, high) = sequential.estimate(counts)
        assert -1 <= low <= mean <= high <= 1 and (low > 0 or high < 0) == sequential.rules_out(counts, 0)


def test_equal_arms_seldom_get_a_winner_however_often_they_are_looked_at():
    def names_a_winner(dice, second):
        counts = Counter()
        results = ((arm, dice.random() < (second if arm else 0.7)) for arm in dice.choices([False, True], k=1000))
        for runs, difference in enumerate(sequential.differences(results), 1):
            counts[difference or 0] += difference is not None
            if runs % 10 == 0 and sequential.rules_out(counts, 0):
                return True
        return False

    equal, unequal = (sum(names_a_winner(random.Random(seed), each) for seed in range(100)) for each in (0.7, 0.85))
    assert equal <= 5 and unequal >= 95


def test_a_small_share_is_compared_with_the_same_hours():
    results = [(at % 10 == 9, at // 500) for at in range(1000)]  # Both arms improve half way.
    assert Counter(sequential.differences(results)) == {None: 900, 0: 100}
