import base64
import random
import re
import subprocess
import sys
from contextlib import suppress

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from codeagent import (
    ChatAgent,
    Cited,
    Document,
    ErrorCode,
    Limits,
    Message,
    ModelError,
    ParsedAgent,
    ParseError,
    Usage,
    tool,
)
from codeagent.core.events import ListItem, TextDelta
from codeagent.core.messages import Image, Pdf
from codeagent.core.model import PdfLimits, Reply
from codeagent.documents.merge import Conflict, joined
from codeagent.documents.partial import Place
from codeagent.testing import ScriptedModel
from codeagent.typed.context import as_in_format
from codeagent.typed.output import output_type
from tests.support.pdfs import SCAN, Invoice, invoice, pdf, read_invoice, reader

PAGES, LINES = invoice(20)
NUMBERS = "\n".join(f"Reading {n} was taken at the north gate." for n in range(200))


def decoded(pages):
    """A document as it is once decoded, which saves starting a process."""
    return Message.user(Pdf("", "a.pdf", len(pages), tuple(map("\n".join, pages))))


def lines_of(answer):
    assert (answer.obj.number, answer.obj.total) == ("INV-7", 99.5)
    return [(each.value, each.page) for each in answer.obj.lines]


def numbers(text):
    return [int(each) for each in re.findall(r"Reading (\d+)", text)]


def test_200_pages_with_1000_lines_go_through_a_window_of_8000_tokens():
    pages, expected = invoice(200)
    model = reader(8000)
    response = ParsedAgent(Invoice, model).run(Document(pdf(*pages)))
    assert len(expected) == 1000 and lines_of(response.unwrap()) == expected
    assert response.usage.model_calls == len(model.requests)  # None was refused as too long.


@settings(max_examples=8)
@given(st.integers(1, 12), st.integers(1, 60), st.integers(2000, 4000), st.booleans())
def test_every_line_comes_once_wherever_the_seams_fall(pages, per_page, window, tells_window):
    pages, expected = invoice(pages, per_page)
    agent = ParsedAgent(Invoice, reader(window, tells_window=tells_window))
    assert lines_of(agent.answer(decoded(pages))) == expected


def test_a_failed_run_resumes_without_its_file_and_replays_on_any_model(driver, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf(*PAGES))

    def read_all_but_the_end(text):
        if "Total 99" in text and "excerpt" in text:
            raise ModelError("Down.")
        return read_invoice(text)

    agent = ParsedAgent(Invoice, reader(2500, read_all_but_the_end), store=tmp_path / "runs.db")
    failed = driver.run(agent, Document(path))
    assert failed.error.message == "Down."
    path.unlink()
    assert lines_of(driver.call(agent.with_model(model := reader(2500)), "resume", failed.run_id).unwrap()) == LINES
    assert len(model.requests) == 1
    assert lines_of(driver.call(agent.with_model(ScriptedModel([])), "replay", failed.run_id).unwrap()) == LINES


def test_a_stream_gives_the_merged_items_and_no_parts_replies(driver):
    events = driver.events(ParsedAgent(list[int], reader(1500, numbers)), NUMBERS)
    assert [each.value for each in events if isinstance(each, ListItem)] == list(range(200))
    assert not any(isinstance(each, TextDelta) for each in events)


def test_a_text_without_line_breaks_is_cut_between_sentences():
    assert ParsedAgent(list[int], reader(1500, numbers)).answer(NUMBERS.replace("\n", " ")).obj == list(range(200))


def test_a_reply_that_is_cut_off_is_asked_for_in_parts_and_the_thread_keeps_the_answer(tmp_path):
    def reply(request):
        found = numbers(request.messages[-1].text)
        return Reply(Message.assistant(str(found[:60])), "length" if len(found) > 60 else "stop", Usage(1, 1), "m")

    agent = ParsedAgent(list[int], ScriptedModel(reply), store=tmp_path / "runs.db")
    assert agent.answer(NUMBERS, thread="t").obj == list(range(200))
    assert agent.chat_messages("Next", thread="t")[-2].text == str(list(range(200)))


def test_a_model_that_reads_pdfs_gets_their_own_pages():
    def reply(request):
        (part,) = [each for each in request.messages[-1].parts if isinstance(each, Pdf)]
        return str(numbers(" ".join(Document(base64.b64decode(part.base64)).part().texts)))

    model = ScriptedModel(reply)
    model.pdf_limits = PdfLimits(10**7, 3)
    model.context_window = 12_000
    pages = [f"{SCAN if n == 0 else ''} BT /F 9 Tf 40 700 Td (Reading {n}) Tj ET" for n in range(4)]
    assert ParsedAgent(list[int], model).answer(Document(pdf(*pages))).obj == [0, 1, 2, 3]
    assert len(model.requests) == 3


def test_long_scans_are_seen_a_few_pages_at_a_time():
    def reply(request):
        pages = re.findall(r"\[Page (\d+)\]", request.messages[-1].text)
        assert len(pages) == sum(isinstance(each, Image) for each in request.messages[-1].parts) <= 2
        return str(pages)

    model = ScriptedModel(reply)
    model.reads_images, model.context_window = True, 5600
    assert ParsedAgent(list[int], model).answer(Document(pdf(*[SCAN] * 5))).obj == [1, 2, 3, 4, 5]


def test_parts_that_conflict_are_an_error():
    with pytest.raises(ParseError, match=r'number is "INV-7" in one part and "INV-8" in another \(pages'):
        ParsedAgent(Invoice, reader(2500)).answer(decoded([*PAGES, ["Invoice INV-8"]]))


def test_a_count_is_refused_and_not_taken_from_one_part():
    with pytest.raises(ParseError, match="conflict"):
        ParsedAgent(int, reader(1500, lambda text: len(numbers(text)))).answer(NUMBERS)


def test_a_zero_gives_way_to_another_parts_value_unless_it_is_written():
    agent = ParsedAgent(Invoice, reader(2500, lambda text: {"number": "", "total": 0} | read_invoice(text)))
    assert lines_of(agent.answer(decoded(PAGES))) == LINES
    assert "total is 0.0 in one part" in agent.run(decoded([["Total 0.00"], *PAGES])).error.message


@pytest.mark.parametrize("none", [0, None])
def test_equal_counts_in_distant_parts_are_not_taken_for_one(none):
    agent = ParsedAgent(int, reader(1500, lambda text: text.count("Alarm") or none))
    text = "The north gate was shut all night.\n" * 250
    assert agent.answer(f"Alarm\n{text}").obj == 1
    assert "conflict" in agent.run(f"Alarm\n{text}\nAlarm").error.message


@pytest.mark.parametrize(
    ("kind", "value"),
    [(int, 1), (tuple[int, int], [1, 1]), (Cited[int], {"value": 1, "page": 1, "quote": "Alarm"})],
)
def test_equal_counts_are_refused_though_that_number_is_written(kind, value):
    agent = ParsedAgent(kind, reader(1500, lambda text: value if "Alarm at" in text else None))
    assert "may be a count" in agent.run(f"Alarm at gate 1\n{NUMBERS}\nAlarm at gate 1").error.message


@pytest.mark.parametrize(
    ("kind", "value"), [(int, 2024), (float, 12), (Cited[int], {"value": 12, "page": 1, "quote": "12 months"})]
)
def test_a_number_that_the_document_repeats_is_one_value(kind, value):
    agent = ParsedAgent(kind, reader(1500, lambda text: value if "12 months" in text else None))
    found = agent.answer(f"12 months from 2024\n{NUMBERS}\n12 months from 2024").obj
    assert found == (kind(**value) if isinstance(value, dict) else value)


def test_names_that_recur_are_not_listed_once_for_each_part():
    model, text = reader(1500, lambda text: re.findall("Acme|Bolt", text)), f"Acme, Bolt\n{NUMBERS}\nAcme"
    assert "a set would take as one" in ParsedAgent(list[str], model).run(text).error.message
    assert ParsedAgent(set[str], model).answer(text).obj == {"Acme", "Bolt"}


def test_a_short_input_loads_no_code_for_parts_or_quotes():
    code = (
        "import sys; from codeagent import ChatAgent, ParsedAgent; from codeagent.testing import ScriptedModel;"
        "ParsedAgent(int, ScriptedModel(['1'])).answer('One');"
        "print(*sorted(name for name in sys.modules if name.startswith('codeagent.documents.')))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert loaded == ["codeagent.documents.document", "codeagent.documents.needs"]


def test_a_long_dict_keeps_every_key_in_order():
    model = reader(1500, lambda text: {str(each): each for each in numbers(text)})
    assert list(ParsedAgent(dict[int, int], model).answer(NUMBERS).obj.items()) == [(n, n) for n in range(200)]


def test_what_no_part_gives_is_no_answer():
    assert "total" in ParsedAgent(Invoice, reader(2500)).run(decoded(PAGES[:-1])).error.reason
    assert ParsedAgent(list[int], reader(1500, lambda _: {"no_answer": "None."})).run(NUMBERS).error.code == "NO_ANSWER"


def test_a_part_is_asked_for_every_required_key_and_may_give_null():
    ParsedAgent(Invoice, model := reader(2500)).answer(decoded(PAGES))
    wanted = jsonschema.Draft202012Validator(model.requests[-1].output.schema)
    assert wanted.is_valid({"answer": {"number": None, "lines": [], "total": None}})
    assert not wanted.is_valid({"answer": {"lines": []}})


def test_a_part_that_lacks_the_total_is_still_asked_for_its_lines():
    def read(text):
        return (
            read_invoice(text) if "Total 99" in text or "whatever this one has" in text else {"no_answer": "No total."}
        )

    assert lines_of(ParsedAgent(Invoice, reader(2500, read)).answer(decoded(PAGES))) == LINES


def test_a_seam_that_was_misread_is_read_again():
    def careless(text):
        found = numbers(text)
        return found if len(found) > 10 or "earlier reading" in text else []

    assert ParsedAgent(list[int], reader(1500, careless)).answer(NUMBERS).obj == list(range(200))
    assert "how often" in ParsedAgent(list[int], reader(1500, careless), retries=0).run(NUMBERS).error.message


def test_validators_judge_only_the_merged_value():
    seen = []

    def check(value, ctx):
        seen.append(len(value))
        raise ValueError("The sum is off.")

    model = reader(1500, numbers)
    assert ParsedAgent(list[int], model, validate=check).run(NUMBERS).error.message == "The sum is off."
    assert seen == [200, 200] and "The sum is off." in model.requests[-1].messages[-1].text


def test_parts_may_pass_the_default_limit_of_calls_but_not_the_users():
    agent, text = ParsedAgent(list[int], reader(1000, numbers)), "\n".join([NUMBERS] * 3)
    response = agent.run(text)
    assert response.usage.model_calls > 50 and response.content.obj == list(range(200)) * 3
    assert agent.run(text, limits=Limits(model_calls=5)).error.code == ErrorCode.AGENT_MAX_ITERATIONS


def test_a_tool_with_side_effects_is_not_offered_to_each_part():
    def book(): ...

    assert "book" in ParsedAgent(list[int], reader(1500, numbers), tools=[book]).run(NUMBERS).error.message
    assert ParsedAgent(list[int], reader(1500, numbers), tools=[tool(book, side_effects=False)]).run(NUMBERS).success


def test_a_chat_answers_from_notes_on_each_line_once_and_says_when_it_has_lost_the_document(driver, tmp_path):
    def read(text):
        assert "How many?" in text
        return (
            str(sum(map(int, re.findall(r"Seen (\d+)", text)))) if "the notes" in text else f"Seen {text.count('Item')}"
        )

    agent = ChatAgent(reader(2000, read), store=tmp_path / "runs.db")
    assert driver.answer(agent, [Document(pdf(*PAGES)), "How many?"], thread="t") == "100"
    question, answer, _ = agent.chat_messages("And?", thread="t")
    assert "document.pdf is too long to keep" in question.text and answer.text == "100"


def test_a_chat_does_not_cut_a_text_that_holds_its_own_question():
    assert ChatAgent(reader(1500, str)).run("How many?\n" + NUMBERS).error.code == ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED


class Section(BaseModel):
    title: str
    lines: list[int]


A, B, C = ({"name": name, "price": 5} for name in ("rope", "oar", "buoy"))


@pytest.mark.parametrize(
    ("kind", "left", "seam", "right", "whole"),
    [
        (list, [A, A, A], [A, A], [A, A, A], [A, A, A, A]),
        (list, [A, A], [], [A], [A, A, A]),
        (list, [A], [], [A, C], [A, A, C]),
        (list, [A, B, C | {"price": 0}], [B, C | {"price": 0}], [B, C], [A, B, C]),
        (list, [B, A], [B], [B, A], [B, A, A]),
        (list, [A, B], [B], [A, B], [A, B, A]),
        (list, [B, A], [B], [C, B], [B, A, C]),
        (set[str], ["a", "b"], [], ["c", "a"], ["a", "b", "c"]),
        (str, "1 High", "1 High", "1 High St", "1 High St"),
        (
            list[Section],
            [{"title": "x", "lines": [1, 2]}],
            [{"lines": [2]}],
            [{"lines": [2, 3]}],
            [{"title": "x", "lines": [1, 2, 3]}],
        ),
        (
            list[Section],
            [{"title": "x", "lines": [5, 7, 5]}],
            [{"lines": [5]}],
            [{"lines": [5, 5]}],
            [{"title": "x", "lines": [5, 7, 5, 5]}],
        ),
    ],
)
def test_joining(kind, left, seam, right, whole):
    assert joined(left, seam, right, Place.of(output_type(kind)), "An oar") == whole


@pytest.mark.parametrize(
    ("left", "seam", "right"),
    [([A, B], [B], [B | {"price": 6}]), ([A], [B], [B, C]), ([A, B], [], [B, C]), ([A, B], None, None), (20, 4, 20)],
)
def test_readings_that_cannot_all_be_right(left, seam, right):
    with pytest.raises(Conflict):
        joined(left, seam, right, Place.of(output_type(object)), "An oar, 5.00")


@pytest.mark.parametrize(("left", "right"), [([A, B, {"name": "buoy"}], [B, C]), ([A, B], [{"name": "rope"}, B, C])])
def test_a_piece_that_the_seam_did_not_give_is_dropped_only_if_its_words_are_there(left, right):
    place = Place.of(output_type(list))
    assert joined(left, [B], right, place, "rope. An oar at 5. A buoy") == [A, B, C]
    with pytest.raises(Conflict, match="an item or a piece"):
        joined(left, [B], right, place, "An oar")


def test_words_that_belong_to_an_item_of_the_seam_show_no_piece_of_another():
    readings = [A, B], [B], [{"price": 5}, B, C], Place.of(output_type(list)), "An oar at 5"
    assert as_in_format(3, joined, *readings) == [A, B, C]
    with pytest.raises(Conflict, match="an item or a piece"):
        joined(*readings)


@pytest.mark.parametrize(
    ("kind", "each", "seam"),
    [
        (list, [A], [{"name": "rope"}]),
        (list, [A], [{"name": None, "price": 0}]),
        (tuple[str, list[float]], ["rent", [9.5]], None),
        (Cited[list[float]], {"value": [9.5], "page": 1, "quote": "Paid 9.50"}, None),
    ],
)
def test_equal_items_that_the_seam_does_not_have_are_not_taken_for_one(kind, each, seam):
    place = Place.of(output_type(kind))
    assert joined(each, each, each, place, "") == as_in_format(3, joined, each, seam, each, place, "") == each
    with pytest.raises(Conflict):
        joined(each, seam, each, place, "")


def test_a_sorted_list_keeps_equal_payments_from_two_parts():
    def read(text):
        return sorted(map(float, re.findall(r"Paid (\S+)", text)))

    lines = NUMBERS.split("\n")
    agent = ParsedAgent(list[float], model := reader(2000, read))
    agent.answer("\n".join(lines))
    shared = min(numbers(each.messages[-1].text) for each in model.requests)[-1]  # The first part's last line.
    for at, amount in [(0, 900.5), (shared - 2, 300.5), (shared + 5, 900.5)]:
        lines[at] = f"Paid {amount} ".ljust(len(lines[at]), "x")
    assert sorted(agent.answer("\n".join(lines)).obj) == [300.5, 900.5, 900.5]


def test_lists_in_any_order_are_joined_rightly_or_refused():
    chance, place, right = random.Random(1), Place.of(output_type(list[str])), 0
    for _ in range(3000):
        before, seam, after = (chance.choices(["Ann", "Anna", "Ann Lee", "Lee", "Bob"], k=2) for _ in range(3))
        readings = [chance.sample(each, len(each)) for each in (before + seam, seam, seam + after)]
        readings[1] = [each + chance.choice(["", " "]) for each in readings[1]]
        with suppress(Conflict):
            assert sorted(joined(*readings, place, "\n".join(seam))) == sorted(before + seam + after)
            right += 1
    assert right > 500
