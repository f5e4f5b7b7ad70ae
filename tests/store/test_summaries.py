"""What no longer fits in a context window is summarised, and never just dropped."""

import re
from dataclasses import replace

import pytest

from codeagent import ChatAgent, ErrorCode, ModelError, tool
from codeagent.core.effects import CallModel
from codeagent.core.events import Summarised, TextDelta
from codeagent.core.history import clipped_to_tokens, estimate_tokens, text_tokens
from codeagent.core.messages import Message, Text
from codeagent.store import pause
from codeagent.testing import ScriptedModel, calls
from tests.support.threads import kept_in


def whole(request):
    return "\n".join(
        getattr(part, "content", None) or getattr(part, "text", "") for each in request.messages for part in each.parts
    )


def codes_in(text):
    return " ".join(dict.fromkeys(re.findall(r"\bK\d+", text)))


def model_with(window, reply, *, known=True):
    """It refuses what is too long, and summarises a text as the codes in it."""

    def answer(request):
        if estimate_tokens(request.messages) > window:
            return ModelError("Too long.", code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED)
        return codes_in(whole(request)) if request.messages[0].text.startswith("Summarise") else reply(request)

    model = ScriptedModel(answer)
    model.context_window = window if known else None
    return model


@pytest.mark.parametrize("long_one", [1, 3])
def test_one_long_message_hides_no_history(keeper, driver, long_one):
    model, events = model_with(4000, lambda _: "Noted."), []
    agent = ChatAgent(model, **kept_in(keeper), on_event=events.append)
    said = ["I am Ada.", "I like tea.", "I live in Oslo."]
    said.insert(long_one, f"Start. {'Filler. ' * 900}End.")
    for text in said:
        driver.answer(agent, text, thread="t")
    assert "I am Ada." in whole(model.requests[-1])
    driver.answer(agent, "Who am I?", thread="t")
    assert all(text in whole(model.requests[-1]) for text in ["I am Ada.", "tea", "Oslo", "Start.", "End.", "left out"])
    assert [event.turns for event in events if isinstance(event, Summarised)][-1] == 1


def test_old_turns_of_a_thread_are_summarised(keeper, driver):
    model = model_with(4000, lambda _: "Noted.")
    agent = ChatAgent(model, **kept_in(keeper))
    for text in ["Always answer in French.", *(f"Order K{number}. {'Thanks. ' * 20}" for number in range(48))]:
        agent.answer(text, thread="t")
    events = driver.events(agent, "Which orders?", thread="t")
    last = model.requests[-1]
    assert "Always answer in French." in whole(last) and codes_in(whole(last)) == " ".join(f"K{n}" for n in range(48))
    assert estimate_tokens(last.messages) <= 2000 and any(isinstance(event, Summarised) for event in events)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == "Noted."
    assert 0 < sum(each.messages[0].text.startswith("Summarise") for each in model.requests) < 10
    assert not agent.store or agent.replay(events[-1].run_id).messages == events[-1].response.messages


def test_a_thread_goes_on_if_no_summary_can_be_had():
    model = ScriptedModel(lambda request: ModelError("No.") if request.messages[0].role == "system" else "Noted.")
    model.context_window = 2000
    agent = ChatAgent(model, store=":memory:")
    assert {agent.answer(f"K{number} {'Thanks. ' * 20}", thread="t") for number in range(40)} == {"Noted."}
    assert "K0 " in whole(model.requests[-1])


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(("pages", "words"), [(20, 300), (2, 4000)])
def test_a_long_tool_loop_keeps_what_its_results_said(driver, known, pages, words):
    def read(page: int):
        return f"K{page} {'word ' * words}"

    def reply(request):
        page = sum(each.role == "tool" for each in request.messages)
        return calls(("read", {"page": page})) if page < pages else codes_in(whole(request))

    events = []
    agent = ChatAgent(model_with(4000, reply, known=known), tools=[read], store=":memory:", on_event=events.append)
    response = driver.run(agent, "List the codes.")
    assert response.unwrap() == " ".join(f"K{page}" for page in range(pages))
    assert any(isinstance(event, Summarised) and event.tool_results for event in events)
    assert response.usage.model_calls > pages + 1 and len(response.messages) == 2 * pages + 2
    again = agent.replay(response.run_id)
    assert (again.content, again.usage) == (response.content, response.usage)


def test_a_replay_counts_the_summary_of_its_thread():
    agent = ChatAgent(model_with(2000, lambda _: "Noted."), store=":memory:")
    responses = [agent.run(f"K{number} {'Thanks. ' * 20}", thread="t") for number in range(20)]
    assert any(each.usage.model_calls == 2 for each in responses)
    assert [agent.replay(each.run_id).usage for each in responses] == [each.usage for each in responses]


@pytest.mark.parametrize("copies_all", [False, True])
@pytest.mark.parametrize("lead", [(), (Message.system("Be safe."),)])
def test_history_is_shortened_as_an_interceptor_left_it(driver, copies_all, lead):
    def hidden(message):
        is_changed = copies_all or "4111" in message.text
        return Message(message.role, (Text(message.text.replace("4111", "****")),)) if is_changed else message

    def redact(step):
        if isinstance(step.effect, CallModel):
            request = step.effect.request
            yield replace(step.effect, request=replace(request, messages=(*lead, *map(hidden, request.messages))))

    model = model_with(1000, lambda _: "Noted.", known=False)
    agent = ChatAgent(model, interceptors=[redact], store=":memory:")
    for text in ["Speak French.", *(f"Card 4111. {'Thanks. ' * 30}" for _ in range(15))]:
        assert driver.answer(agent, text, thread="t") == "Noted."
    assert not any("4111" in whole(each) for each in model.requests)
    assert "Speak French." in whole(model.requests[-1])


@pytest.mark.parametrize("during_summary", [False, True])
def test_a_turn_that_goes_on_after_it_was_summarised_costs_the_summary_nothing(store, during_summary):
    guarded = tool(lambda: "K900", name="refund", requires_approval=True)
    desk = ChatAgent(ScriptedModel([calls(("refund", {})), "Done."]), tools=[guarded], store=store, approver=pause)
    desk.with_model(ScriptedModel(["Hello."])).answer("Hi.", thread="t")
    store.approve("r", desk.run("Refund me.", thread="t", run_id="r").error.pending[0].step)

    def resume_meanwhile(step):
        if during_summary and step.effect.request.messages[0].role == "system":
            desk.resume("r").unwrap()

    model = model_with(4000, lambda _: "Noted.")
    agent = ChatAgent(model, store=store, interceptors=[resume_meanwhile])
    agent.with_model(ScriptedModel(lambda _: "Noted.")).run_many(
        [f"K{n} {'Thanks. ' * 20}" for n in range(25)], thread="t"
    )
    for number in range(25, 50):
        agent.answer(f"K{number} {'Thanks. ' * 20}", thread="t")
    desk.resume("r").unwrap()
    agent.answer("Which?", thread="t")
    assert {"K900", *(f"K{number}" for number in range(25, 50))} <= set(codes_in(whole(model.requests[-1])).split())


@pytest.mark.parametrize(
    "text", ["字" * 5000, "字" * 2000 + "a" * 50_000 + "字" * 2000, "a" * 2000 + "😀" * 9000], ids=len
)
def test_a_text_in_any_script_is_clipped_to_its_room(text):
    assert 100 < text_tokens(clipped_to_tokens(text, 500)) <= 500
