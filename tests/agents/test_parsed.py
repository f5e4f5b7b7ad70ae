import json
import pickle
import runpy
from datetime import date
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

import pytest
from jsonschema import Draft202012Validator
from pydantic import AfterValidator, BaseModel, Field

from codeagent import ConfigurationError, Describer, NoAnswer, ParsedAgent, ParseError, ReplyCutOff, ReplyRefused
from codeagent.agents.parsed import ask_typed
from codeagent.core.events import ListItem, PartialObject, Retry, TextDelta
from codeagent.core.messages import Message
from codeagent.core.model import Reply
from codeagent.core.usage import Usage
from codeagent.models import get_model
from codeagent.testing import ScriptedModel, calls
from tests.support.model_server import HTTP_PROVIDERS, ModelServer
from tests.support.output_types import Book, Pair, Point, Query, Say, Shelf, Size, Tree, Wait
from tests.support.real_models import small_model_folder

EMMA = '{"title": "Emma", "pages": 474}'
DUNE = '{"title": "Du]n\\"e\\\\", "pages": 412}'
BAD = '{"title": "Emma", "pages": 0}'
emma, dune = Book(title="Emma", pages=474), Book(title='Du]n"e\\', pages=412)


class Question(BaseModel):
    answer: str = ""
    no_answer: bool = False


def wrapped(text):
    return f'{{"answer": {text}}}'


def streamed(target, *replies):
    return list(ParsedAgent(target, ScriptedModel(replies)).stream("Go"))


def item_events(events):
    return [
        (e.index, e.value) if isinstance(e, ListItem) else e.reset for e in events if isinstance(e, ListItem | Retry)
    ]


@pytest.mark.parametrize("form", [wrapped, str, lambda text: f"Sure:\n```json\n{wrapped(text)}\n```"])
@pytest.mark.parametrize(
    ("target", "text", "expected"),
    [
        (Book, EMMA, emma),
        (list[Book], f"[{EMMA}]", [emma]),
        (Point, '{"x": 1, "y": 2}', Point(1, 2)),
        (Pair, '{"left": "a", "right": 2}', {"left": "a", "right": 2}),
        (Size, '"small"', Size.SMALL),
        (Say | Wait, '{"kind": "say", "answer": "Hi"}', Say(kind="say", answer="Hi")),
        (Question, '{"answer": "Hi"}', Question(answer="Hi")),
        (Question, '{"no_answer": true}', Question(no_answer=True)),
        (Tree, '{"name": "a", "children": [{"name": "b"}]}', Tree(name="a", children=[Tree(name="b")])),
        (dict[str, int], '{"answer": 1}', {"answer": 1}),
        (Book | None, "null", None),
        (int, "0", 0),
        (str, '"a {b}"', "a {b}"),
        (Any, "[1]", [1]),
        ({"type": "array", "items": {"$ref": "#"}}, "[[]]", [[]]),
    ],
)
def test_every_kind_of_type_is_read_wrapped_or_bare(target, text, expected, form):
    model = ScriptedModel([form(text)])
    assert ParsedAgent(target, model).answer("Go").obj == expected
    schema = model.requests[0].output.schema
    assert schema["type"] == "object"
    Draft202012Validator(schema).validate(json.loads(wrapped(text)))


def test_the_response(driver):
    reply = wrapped('{"text": "rug", "page_size": null}')
    response = driver.run(ParsedAgent(Query, ScriptedModel([reply])), "Go")
    assert response.content.obj == Query(text="rug")
    assert response.content.map(lambda query: query.page_size).obj == 20
    assert response.to_dict()["content"] == {
        "obj": {"text": "rug", "page_size": 20, "tags": [], "until": None},
        "text": reply,
        "repairs": ["page_size: read null as absent"],
    }


def test_errors_go_back_until_the_retries_are_spent(driver):
    model = ScriptedModel([wrapped(BAD), "Hm.", EMMA])
    assert driver.answer(ParsedAgent(Book, model), "Go").obj == emma
    assert "pages: Input should be greater than or equal to 1 (got 0)" in model.requests[1].messages[-1].text

    response = driver.run(ParsedAgent(Book, ScriptedModel([BAD] * 3), retries=1), "Go")
    assert isinstance(response.error, ParseError)
    assert response.usage.model_calls == 2


def test_user_validators_reject_and_canonicalise():
    def code(text):
        if len(text) != 2:
            raise ValueError("use the two-letter code")
        return text.upper()

    model = ScriptedModel([wrapped('"Norway"'), wrapped('"no"')])
    assert ParsedAgent(Annotated[str, AfterValidator(code)], model).answer("Go").obj == "NO"
    assert "use the two-letter code" in model.requests[1].messages[-1].text


def test_the_fallback_keeps_tool_results_and_drops_bad_replies(driver):
    looked_up = []

    def count_pages(title: str) -> int:
        """Count a book's pages."""
        looked_up.append(title)
        return 474

    main, spare = ScriptedModel([calls(("count_pages", {"title": "Emma"})), BAD, BAD]), ScriptedModel([EMMA], name="b")
    response = driver.run(ParsedAgent(Book, main, retries=1, fallback_model=spare, tools=[count_pages]), "Go")
    assert (response.content.obj, response.model, looked_up) == (emma, "scripted:b", ["Emma"])
    assert [message.role for message in spare.requests[0].messages] == ["system", "user", "assistant", "tool"]


@pytest.mark.parametrize("target", [Book, Query, str, list[str], dict[str, str], Any, {"type": "object"}])
@pytest.mark.parametrize(
    "reply",
    [
        wrapped('{"no_answer": "too blurry"}'),
        'Sorry. {"no_answer": "too blurry"}',
        '{"answer": null, "no_answer": "too blurry"}',
        wrapped('"no_answer: too blurry"'),
    ],
)
def test_no_answer_is_raised_and_not_retried(target, reply):
    model = ScriptedModel([reply])
    with pytest.raises(NoAnswer) as caught:
        ParsedAgent(target, model).answer("Go")
    assert caught.value.reason == "too blurry"
    Draft202012Validator(model.requests[0].output.schema).validate({"answer": {"no_answer": "too blurry"}})


@pytest.mark.parametrize(
    ("target", "reply"),
    [
        (Book, f'{{"answer": {EMMA}, "no_answer": "I guessed"}}'),
        (Book, f'{wrapped(EMMA)} or else {{"no_answer": "unsure"}}'),
        (Query, wrapped("null")),
        (Question, wrapped('{"answer": []}')),
        (str, '{"answer": "Par'),
        (str, wrapped('"Paris"') + "\nNo: " + wrapped('"Lyon"')),
        ({"properties": {"title": {"type": "string"}}}, '{"error": "busy"}'),
    ],
)
def test_a_doubtful_envelope_is_refused(target, reply):
    with pytest.raises(ParseError):
        ParsedAgent(target, ScriptedModel([reply]), retries=0).answer("Go")


@pytest.mark.parametrize(("finish", "error"), [("length", ReplyCutOff), ("refusal", ReplyRefused)])
def test_an_unfinished_reply_is_not_parsed(finish, error, driver):
    model = ScriptedModel([Reply(Message.assistant(EMMA), finish, Usage(), "m")])
    assert isinstance(driver.run(ParsedAgent(Book, model), "Go").error, error)


def test_two_stages(driver):
    writer, parser = ScriptedModel(["Emma, of 474 pages."]), ScriptedModel([BAD, EMMA])
    agent = ParsedAgent(Book, writer, single_stage=False, parser_model=parser, parser_prompt="Be exact.")
    response = driver.answer(agent, "Go")
    assert (response.obj, response.text) == (emma, "Emma, of 474 pages.")
    assert writer.requests[0].output is None
    system, draft = parser.requests[0].messages
    assert system.text.startswith("Be exact.")
    assert draft.text == response.text


def test_the_prompt_has_the_users_words_the_type_and_the_examples():
    class Terse(Describer):
        def describe_type(self, output):
            return f"<{output.name}>"

    agent = ParsedAgent(Book, ScriptedModel([]), prompt="Find {it}.", describer=Terse(), examples=[("Emma?", emma)])
    system, *turns = agent.chat_messages("Go")
    assert system.text.startswith("Find {it}.")
    assert "<Book>" in system.text
    assert [turn.text for turn in turns] == ["Emma?", wrapped(EMMA), "Go"]


@pytest.mark.parametrize("options", [{"retries": -1}, {"parser_prompt": "x"}, {"examples": [("a", {"title": "b"})]}])
def test_bad_settings_fail_at_once(options):
    with pytest.raises(ConfigurationError):
        ParsedAgent(Book, ScriptedModel([]), **options)


def test_an_agent_survives_pickling():
    assert pickle.loads(pickle.dumps(ParsedAgent(list[Book], ScriptedModel([EMMA])))).answer("Go").obj == [emma]


def test_a_small_real_model_answers_under_the_grammar():
    class Person(BaseModel):
        name: str
        age: int

    model = get_model(f"local:{small_model_folder()}", max_tokens=60)
    agent = ParsedAgent(Person, model, prompt="Extract the person.", temperature=0)
    assert agent.answer("Our oldest member, Tom Hale, turned 81.").obj == Person(name="Tom Hale", age=81)


def test_the_invoice_example_sends_a_wrong_sum_back(capsys):
    line = {"item": "toner", "quantity": 2, "unit_price": 31.5}
    invoice = {"number": "A-0017", "vendor": "Birch", "issued": "9 January 2025", "lines": [line]}
    model = ScriptedModel([json.dumps(invoice | {"total": total}) for total in (36, 63)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "extract_invoice.py"))["main"](model)
    assert json.loads(capsys.readouterr().out)["total"] == "63"
    assert "add up to 63.0" in model.requests[1].messages[-1].text


def test_a_flow_can_set_each_attempts_temperature():
    class Warming(ParsedAgent):
        def flow(self, input, messages, run):
            return ask_typed(run, self.output, messages, retries=2, temperature=lambda attempt: attempt / 2)

    model = ScriptedModel([BAD, BAD, EMMA])
    Warming(Book, model).answer("Go")
    assert [request.temperature for request in model.requests] == [0, 0.5, 1]


@pytest.mark.parametrize("form", [wrapped, str])
def test_partial_objects_grow_and_never_show_half_a_number(form):
    events = streamed(Shelf, form(f'{{"label": "Old novels", "books": [{EMMA}, {DUNE}]}}'))
    partials = [event.value for event in events if isinstance(event, PartialObject)]
    assert all(isinstance(partial, Shelf) for partial in partials)
    assert len({partial.label for partial in partials}) > 1
    assert {book.pages for partial in partials for book in partial.books or ()} == {None, 474, 412}
    assert events[-1].response.content.obj.books == [emma, dune]


@pytest.mark.parametrize("padding", range(4))
@pytest.mark.parametrize("form", [wrapped, str, lambda text: f"<think>\n[{BAD}]\n</think>Here [1]:\n```json\n{text}"])
def test_items_arrive_validated_before_the_reply_ends(form, padding):
    events = streamed(list[Book], " " * padding + form(f"[{DUNE}, {EMMA}, {EMMA}]"))
    assert item_events(events) == [(0, dune), (1, emma), (2, emma)]
    second = [event for event in events if isinstance(event, ListItem)][1]
    assert any(isinstance(event, TextDelta) for event in events[events.index(second) :])


def test_items_that_could_not_be_streamed_come_at_the_end():
    events = streamed(list[Book], f"[{EMMA}, {{title: 'Emma', pages: 474}}, {DUNE}]")
    assert item_events(events) == [(0, emma), (1, emma), (2, dune)]


def test_withdrawn_items_are_reset():
    assert item_events(streamed(list[Book], f"[{EMMA}, {BAD}, {EMMA}]", f"[{DUNE}]")) == [(0, emma), True, (0, dune)]
    assert item_events(streamed(list[Book], f"[{EMMA}]\n</think>\n[{DUNE}]")) == [(0, emma), True, (0, dune)]


def test_generated_defaults_and_list_validators_cause_no_reset():
    class Tagged(BaseModel):
        name: str
        id: str = Field(default_factory=lambda: uuid4().hex)

    assert [index for index, _ in item_events(streamed(list[Tagged], '[{"name": "a"}, {"name": "b"}]'))] == [0, 1]
    assert item_events(streamed(Annotated[list[int], AfterValidator(sorted)], "[2, 1]")) == [(0, 1), (1, 2)]


@pytest.mark.parametrize("in_list", [False, True])
def test_partial_objects_have_typed_fields_and_never_half_a_date_or_choice(in_list):
    class Order(BaseModel):
        size: Size
        day: date
        note: str

    text = '{"size": "extra_large", "day": "2025-03-04", "note": "Leave it at the door"}'
    events = streamed(list[Order], f"[{text}]") if in_list else streamed(Order, text)
    orders = [event.value[0] if in_list else event.value for event in events if isinstance(event, PartialObject)]
    assert {order.size for order in orders} - {None} == {Size.EXTRA_LARGE}
    assert {order.day for order in orders} - {None} == {date(2025, 3, 4)}
    assert len({order.note for order in orders}) > 3


@pytest.mark.parametrize("provider", HTTP_PROVIDERS)
def test_the_last_try_is_held_to_the_type_even_where_tools_rule_that_out(provider):
    def lookup(title: str) -> int:
        """The pages of a book."""
        return 474

    with ModelServer("It has 474 pages.", "474 pages.", wrapped(EMMA)) as server:
        assert ParsedAgent(Book, server.model(provider), tools=[lookup]).answer("Emma?").obj == emma
    assert ["tools" in request.body for request in server.requests] == [True, True, provider in ("openai", "anthropic")]
    assert '"no_answer": {"type": "string"}' in json.dumps(server.requests[-1].body)


def test_the_text_reparsed_for_partial_objects_is_linear_in_the_reply():
    events = streamed(str, wrapped(json.dumps("word " * 8000)))
    assert 40_000 < sum(len(event.value) for event in events if isinstance(event, PartialObject)) < 30 * 40_000
