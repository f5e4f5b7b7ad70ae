import asyncio
import random
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from codeagent import (
    ChatAgent,
    ConfigurationError,
    ErrorCode,
    Limits,
    ModelError,
    ParsedAgent,
    RunContext,
    ToolError,
    tool,
)
from codeagent.core.errors import RunPaused, StoreError
from codeagent.store import Store, pause, tables
from codeagent.testing import ScriptedModel, calls
from tests.support.crashes import Shop, kill_at_random, resume_and_check
from tests.support.windows import PROCESSES

PAY = calls(("pay", {"amount": 5}))


class PowerCut(BaseException):
    pass


class Bank:
    def __init__(self, store, **settings):
        self.store, self.settings, self.paid, self.keys, self.fails = store, settings, [], [], False

    def pay(self, amount: int, context: RunContext):
        self.paid.append(amount)
        self.keys.append(context.idempotency_key)
        if self.fails:
            self.fails = False
            raise PowerCut
        return "paid"

    def agent(self, *replies, **options):
        return ChatAgent(ScriptedModel(replies), tools=[tool(self.pay, **self.settings)], store=self.store, **options)

    def cut_during_payment(self):
        self.fails = True
        with pytest.raises(PowerCut):
            self.agent(PAY).run("Pay.", run_id="r")


def last_results(agent):
    return [part.content for part in agent.model.requests[-1].messages[-1].parts]


def test_a_failed_run_goes_on_from_its_failure(store, driver):
    bank = Bank(store)
    assert not driver.run(bank.agent(PAY, ModelError("Down.")), "Pay.", run_id="r").success
    assert store.run("r").error["message"] == "Down."
    response = driver.call(bank.agent("Done."), "resume", "r")
    assert (response.content, response.usage.model_calls, bank.paid) == ("Done.", 2, [5])
    assert (store.run("r").status, store.run("r").error) == ("succeeded", None)


def test_a_run_that_met_a_limit_goes_on_under_a_higher_one(store):
    bank = Bank(store)
    assert not bank.agent(PAY, limits=Limits(model_calls=1)).run("Pay.", run_id="r").success
    assert (bank.agent("Done.").answer("Pay.", run_id="r"), bank.paid) == ("Done.", [5])


def test_unusable_replies_are_asked_for_again_but_calls_are_not_made_again(store, driver):
    bank = Bank(store)

    def agent(*replies):
        return ParsedAgent(list[int], ScriptedModel(replies), tools=[bank.pay], retries=1, store=store)

    assert driver.run(agent(PAY, "what?", "eh?"), "Pay.", run_id="r").error.code == ErrorCode.VALIDATION_ERROR
    assert (driver.answer(agent("[5]"), "Pay.", run_id="r").obj, bank.paid) == ([5], [5])


def test_an_error_that_the_flow_got_past_is_not_tried_again(store):
    class Stubborn(ChatAgent):
        def flow(self, input, messages, run):
            try:
                return (yield from super().flow(input, messages, run))
            except ModelError:
                return "late: " + (yield from super().flow(input, messages, run))

    Stubborn(ScriptedModel([ModelError("One."), ModelError("Two.")]), store=store).run("Hi", run_id="r")
    assert Stubborn(ScriptedModel(["ok"]), store=store).resume("r").content == "late: ok"


def test_a_call_in_flight_is_reported_and_not_made_again(store, driver):
    bank = Bank(store)
    bank.cut_during_payment()
    assert store.run("r").status == "interrupted"
    error = driver.call(bank.agent(), "resume", "r").error
    assert (error.code, [each.asked for each in error.pending]) == (ErrorCode.TOOL_OUTCOME_UNKNOWN, ["pay(amount=5)"])
    assert store.pending("r") == list(error.pending)
    assert "In flight: 2/1/1" in bank.agent().resume("r", rerun=["1"]).error.message
    agent = bank.agent("Done.")
    assert driver.call(agent, "resume", "r", results={"2/1/1": {"receipt": 7}}).content == "Done."
    assert (last_results(agent), bank.paid) == (['{"receipt": 7}'], [5])


def test_a_call_in_flight_can_be_declared_failed(store):
    bank = Bank(store)
    bank.cut_during_payment()
    agent = bank.agent("Sorry.")
    assert agent.resume("r", results={"2/1/1": ToolError("Declined.")}).content == "Sorry."
    assert last_results(agent) == ["ToolError: Declined."]


@pytest.mark.parametrize(("side_effects", "choice"), [(True, {"rerun": ["2/1/1"]}), (False, {})])
def test_a_call_is_made_again_on_request_or_if_harmless(store, side_effects, choice):
    bank = Bank(store, side_effects=side_effects)
    bank.cut_during_payment()
    assert bank.agent("Done.").resume("r", **choice).content == "Done."
    assert bank.keys == ["r/2/1/1", "r/2/1/1"]


def test_a_run_pauses_until_each_approval_is_decided(store, driver):
    bank = Bank(store, requires_approval=True)
    both = calls(("pay", {"amount": 5}), ("pay", {"amount": 900}))
    error = driver.run(bank.agent(both), "Pay.", run_id="r", approver=pause).error
    assert isinstance(error, RunPaused)
    (small,) = error.pending
    assert error.to_dict()["pending"] == [{"step": "2", "tool": "pay", "arguments": {"amount": 5}, "code": None}]
    assert driver.call(bank.agent(), "resume", "r").error.pending == (small,)
    assert [run.run_id for run in store.runs(status="paused")] == ["r"]
    assert "agent.resume()" in bank.agent().replay("r").error.message

    driver.call(store, "approve", "r", small.step)
    (large,) = driver.call(bank.agent(approver=pause), "resume", "r").error.pending
    assert large.asked == "pay(amount=900)"
    driver.call(store, "deny", "r", large.step)
    with pytest.raises(StoreError, match="decided already"):
        store.approve("r", large.step)
    agent = bank.agent("One paid.")
    assert (driver.call(agent, "resume", "r").content, bank.paid) == ("One paid.", [5])
    assert "not approved" in last_results(agent)[1]


def test_the_approvals_of_parallel_sub_agents_are_listed_together(store):
    bank = Bank(None, requires_approval=True)
    tasks = calls(("ChatAgent", {"task": "One."}), ("ChatAgent", {"task": "Two."}))
    boss = ChatAgent(ScriptedModel([tasks]), tools=[bank.agent(PAY, PAY).as_tool()], store=store, approver=pause)
    assert [each.step for each in boss.run("Pay twice.").error.pending] == ["2/1/1/2", "2/2/1/2"]


def test_an_approver_given_to_resume_decides(store):
    bank = Bank(store, requires_approval=True)
    bank.agent(PAY, approver=pause).run("Pay.", run_id="r")
    assert bank.agent("Done.", approver=pause).resume("r", approver=lambda request: True).success
    assert bank.paid == [5]


def test_a_fork_asks_again_before_it_repeats_an_approved_call(store):
    bank = Bank(store, requires_approval=True)
    bank.agent(PAY, "Done.").run("Pay.", run_id="r", approver=lambda request: True)
    assert bank.agent().fork("r", "3/1/1", approver=pause).error.code == ErrorCode.APPROVAL_PENDING
    assert bank.paid == [5]


def test_pausing_needs_a_store():
    with pytest.raises(ConfigurationError, match="store="):
        Bank(None, requires_approval=True).agent(PAY, approver=pause).answer("Pay.")


def approve_and_resume(store):
    (waiting,) = store.pending("r")
    store.approve("r", waiting.step)
    bank = Bank(store, requires_approval=True)
    return bank.agent("Done.").resume("r").content, bank.paid


def test_another_process_approves_and_resumes(store):
    Bank(store, requires_approval=True).agent(PAY, approver=pause).run("Pay.", run_id="r")
    with ProcessPoolExecutor(1, PROCESSES) as other:
        assert other.submit(approve_and_resume, store).result() == ("Done.", [5])
    assert store.run("r").status == "succeeded"


class Held:
    """A run that waits inside its first model call."""

    def __init__(self, bank):
        self.began, self.may_end = threading.Event(), threading.Event()
        self.response = ThreadPoolExecutor(1).submit(
            bank.agent().with_model(ScriptedModel(self.reply)).run, "Pay.", run_id="r"
        )
        assert self.began.wait(60)

    def reply(self, request):
        self.began.set()
        self.may_end.wait(60)
        return PAY if len(request.messages) == 1 else "First."

    def finish(self):
        self.may_end.set()
        return self.response.result()


def test_a_live_run_cannot_be_resumed(store, store_url):
    bank = Bank(Store(store_url, lease_seconds=5))
    held = Held(bank)
    assert bank.agent(PAY, "Second.").resume("r").error.code == ErrorCode.RUN_CONFLICT
    assert (held.finish().content, bank.paid) == ("First.", [5])


def test_a_process_that_lost_its_lease_does_nothing_more(store, store_url):
    bank = Bank(Store(store_url, lease_seconds=600))
    held = Held(bank)
    with store.database.connect() as connection:
        connection.execute(tables.runs.update().values(lease_until=0))
    assert store.run("r").status == "interrupted"
    assert bank.agent(PAY, "Second.").resume("r").content == "Second."
    assert (held.finish().error.code, bank.paid) == (ErrorCode.RUN_CONFLICT, [5])
    assert bank.agent().replay("r").content == "Second."


def test_of_many_that_resume_together_one_does_the_work(store, store_url):
    bank = Bank(Store(store_url, lease_seconds=5))
    bank.agent(ModelError("Down.")).run("Pay.", run_id="r")
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: bank.agent(PAY, "Done.").resume("r"), range(6)))
    assert {each.content or each.error.code for each in responses} - {ErrorCode.RUN_CONFLICT} == {"Done."}
    assert bank.paid == [5]


def test_a_cancelled_run_gives_up_its_lease(store):
    async def main():
        began = asyncio.Event()

        async def pay(amount: int):
            began.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(
            ChatAgent(ScriptedModel([PAY]), tools=[pay], store=store).run_async("Pay.", run_id="r")
        )
        await began.wait()
        task.cancel()
        await asyncio.wait([task])
        return await store.run_async("r"), await store.pending_async("r")

    run, pending = asyncio.run(main())
    assert (run.status, len(pending)) == ("interrupted", 1)
    assert store.run_rows.get("r", None).lease_until is None


def test_killed_runs_lose_and_repeat_nothing(store, tmp_path):
    shops = {f"run-{number}": Shop(tmp_path / f"{number}.log") for number in range(6)}
    chance = random.Random(6)
    assert any([kill_at_random(shop, store, run_id, chance) for run_id, shop in shops.items()])  # noqa: C419
    for run_id, shop in shops.items():
        resume_and_check(shop, store, run_id)
