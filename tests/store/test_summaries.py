"""What no longer fits in a context window is summarised, and never just dropped."""

import re

import pytest

from codeagent import ChatAgent, ErrorCode, ModelError
from codeagent.core.events import Summarised, TextDelta
from codeagent.core.history import estimate_tokens
from codeagent.testing import ScriptedModel, calls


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
def test_one_long_message_hides_no_history(store, driver, long_one):
    model, events = model_with(4000, lambda _: "Noted."), []
    agent = ChatAgent(model, store=store, on_event=events.append)
    said = ["I am Ada.", "I like tea.", "I live in Oslo."]
    said.insert(long_one, f"Start. {'Filler. ' * 900}End.")
    for text in said:
        driver.answer(agent, text, thread="t")
    assert "I am Ada." in whole(model.requests[-1])
    driver.answer(agent, "Who am I?", thread="t")
    assert all(text in whole(model.requests[-1]) for text in ["I am Ada.", "tea", "Oslo", "Start.", "End.", "left out"])
    assert [event.turns for event in events if isinstance(event, Summarised)][-1] == 1


def test_old_turns_of_a_thread_are_summarised(store, driver):
    model = model_with(4000, lambda _: "Noted.")
    agent = ChatAgent(model, store=store)
    for text in ["Always answer in French.", *(f"Order K{number}. {'Thanks. ' * 20}" for number in range(48))]:
        agent.answer(text, thread="t")
    events = driver.events(agent, "Which orders?", thread="t")
    last = model.requests[-1]
    assert "Always answer in French." in whole(last) and codes_in(whole(last)) == " ".join(f"K{n}" for n in range(48))
    assert estimate_tokens(last.messages) <= 2000 and any(isinstance(event, Summarised) for event in events)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == "Noted."
    assert 0 < sum(each.messages[0].text.startswith("Summarise") for each in model.requests) < 10
    assert agent.replay(events[-1].run_id).messages == events[-1].response.messages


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
    assert agent.replay(response.run_id).content == response.content
