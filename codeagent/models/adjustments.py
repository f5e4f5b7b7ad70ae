"""On this refusal, send that instead, and remember.

What a model accepts cannot be told from its name, least of all behind a gateway. So a request is first sent as it was
asked for, and the server's own words choose the row that changes it. Any other refusal is an error.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Container, Hashable, Iterable
from typing import NamedTuple

from codeagent.core.errors import ErrorCode
from codeagent.core.messages import ToolResult
from codeagent.core.model import ModelRequest
from codeagent.models import drafts
from codeagent.models.dialects import Encoded
from codeagent.models.drafts import Draft
from codeagent.models.providers import Settings

MOST_REMEMBERED = 10_000  # Subjects of one row. To forget one costs another refusal.
_REFUSALS = (ErrorCode.LLM_BAD_REQUEST, ErrorCode.LLM_BAD_REPLY, ErrorCode.LLM_UNAVAILABLE)

log = logging.getLogger("codeagent")

Encoder = Callable[[ModelRequest, Settings], Encoded]
Change = Callable[[Draft, Container[Hashable]], Draft]


class Adjustment(NamedTuple):
    """`about` gives the subjects in a request that the refusal holds for. `change` gets those that were refused."""

    refusal: str
    instead: str
    change: Change
    about: Callable[[Draft], Iterable[Hashable]] = lambda _: ["every request"]
    level: int = logging.INFO


def _plainly(change: Callable[[Draft], Draft]) -> Change:
    return lambda draft, _: change(draft)


def _edit(edit: drafts.Edit) -> Change:
    return lambda draft, _: draft.edited(edit)


def _effort(effort: str | None) -> Change:
    return lambda draft, _: draft.set(reasoning_effort=effort)


def _no_schema(draft: Draft, _: object) -> Draft:
    return draft.asking(output=None)


def _no_temperature(draft: Draft, _: object) -> Draft:
    return draft.asking(temperature=None).set(temperature=None)


def _its_schema(draft: Draft) -> list[int]:
    return [hash(json.dumps(output.schema, default=str))] if (output := draft.request.output) else []


def _its_signatures(draft: Draft) -> Iterable[int]:
    return filter(None, map(drafts.signature_of, draft.request.messages))


def _its_last_calls(draft: Draft) -> list[str]:
    return [part.call_id for part in draft.request.messages[-1].parts if isinstance(part, ToolResult)]


def _thinking_off(draft: Draft) -> list[str]:
    """Any other effort that a model lacks is the user's mistake, and stays an error."""
    return ["none"] if draft.settings.reasoning_effort == "none" else []


def _lacks(name: str) -> str:
    """The ways to say that a field is unknown or fixed, which is not to say that its value is out of range."""
    before = r"unsupported|unknown|unrecognized|not support|n't support"
    after = r"not supported|unsupported|deprecated|not permitted|not allowed|may only be set|must be unset|only [\d.]+ "
    return rf"({before})\b.{{0,40}}{name}|{name}\b.{{0,60}}({after})"


_NO_SUCH_EFFORT = (
    r"reasoning.effort|'(none|low)'|reasoning is mandatory|thinking\.type\.disabled|between_tools"
    r"|only works in thinking mode"
)
_LOUD = logging.WARNING  # The user's own setting is not kept.

# The first row that matches the refusal and changes the request is taken. Rows are applied in this order too.
ADJUSTMENTS = (
    # Anthropic binds thinking to all that came before it. OpenAI and Google bind it to the account or the model.
    Adjustment(
        r"invalid .?(signature|data).? in .?(redacted_)?thinking|thinking.? blocks.{0,60}cannot be modified"
        r"|invalid_encrypted_content|corrupted thought signature|thought signature is not valid",
        "without the thinking of earlier turns",
        drafts.without_thinking,
        _its_signatures,
    ),
    Adjustment(
        r"reasoning_content.{0,40}(must be passed back|is missing)|missing .?reasoning_content",
        "with reasoning_content in every turn",
        _edit(drafts.fill_in_reasoning),
    ),
    Adjustment(
        _lacks(r"(reasoning_content|reasoning_details|'reasoning)"),
        "without reasoning in its turns",
        _edit(drafts.drop_reasoning),
    ),
    Adjustment(r"(any|one|all)Of.{0,60}top.level", "with each tool's schema flat", _plainly(drafts.with_flat_tools)),
    Adjustment(
        r"multimodal function responses", "with images after the results", _plainly(drafts.with_images_after_results)
    ),
    Adjustment(r"json_validate_failed", "with a strict schema", _plainly(drafts.with_strict_schema), _its_schema),
    Adjustment(_lacks("strict"), "without strict", _edit(drafts.drop_strict)),
    Adjustment(
        r"grammar is too large|grammar compilation|schema is too complex|invalid (json )?schema for response.format"
        r"|too many (optional parameters|parameters with union|states)",
        "with this type in the prompt alone",
        _no_schema,
        _its_schema,
    ),
    Adjustment(
        r"response.format|json.schema|structured.output|not support output.format",
        "with types in the prompt alone",
        _no_schema,
    ),
    Adjustment(r"stream.options|include_usage", "without stream_options", _edit(drafts.drop("stream_options"))),
    Adjustment(r"encrypted content is not supported", "without include", _edit(drafts.drop("include"))),
    Adjustment(
        _lacks("max_tokens") + r"|use .?max_completion_tokens",
        "with max_completion_tokens",
        _edit(drafts.rename_max_tokens),
    ),
    Adjustment(
        _lacks("top_p") + r"|top_p.? cannot both",
        "without top_p",
        lambda draft, _: draft.set(top_p=None),
        level=_LOUD,
    ),
    Adjustment(_lacks("temperature"), "without a temperature", _no_temperature, level=_LOUD),
    Adjustment(r"between_tools", "with thinking between tools only", _edit(drafts.think_between_tools)),
    Adjustment(r"supported values are.{0,20}minimal", "with minimal effort", _effort("minimal"), _thinking_off, _LOUD),
    Adjustment(_NO_SUCH_EFFORT, "with low effort", _effort("low"), _thinking_off, _LOUD),
    # With a budget, Claude cannot begin to think in the middle of a turn, as after another model's call.
    Adjustment(r"expected .?thinking.? or", "without thinking for the rest of a turn", _effort(None), _its_last_calls),
    Adjustment(
        r"adaptive thinking is not supported|not support the effort parameter|thinking.level is not supported",
        "with a budget for thinking",
        _plainly(drafts.with_thinking_budget),
    ),
    Adjustment(r"think value .{0,20} is not supported", "with thinking simply on", _edit(drafts.think_at_any_level)),
    Adjustment(_NO_SUCH_EFFORT, "without an effort", _effort(None), _thinking_off, _LOUD),
)

# The subjects that were refused, oldest first, under the number of each row.
Lessons = dict[int, dict[Hashable, None]]


class Negotiation:
    """The forms in which one request is sent. `lessons` is its model's, and gains only from a form that is accepted."""

    def __init__(self, model_id: str, lessons: Lessons, draft: Draft, encode: Encoder) -> None:
        self._model_id = model_id
        self._lessons = lessons
        self._draft = draft
        self._encode = encode
        self._on_trial: Lessons = {}
        self.encoded = self._encoded({})

    def adjust(self, status: int, code: ErrorCode, said: str) -> bool:
        """After a failure: whether `encoded` is now another form, which is worth sending at once."""
        # Some servers refuse with a 500, and gateways pass a refusal on inside a 200.
        if status not in (200, 400, 404, 422, 500, 501) or code not in _REFUSALS:
            return False
        for number, row in enumerate(ADJUSTMENTS):
            if number not in self._on_trial and re.search(row.refusal, said, re.IGNORECASE):
                trial = self._on_trial | {number: dict.fromkeys(row.about(self._draft))}
                if (encoded := self._encoded(trial)) != self.encoded:
                    self._on_trial, self.encoded = trial, encoded
                    return True
        return False

    def remember(self) -> None:
        for number, subjects in self._on_trial.items():
            known = self._lessons.get(number, {})
            # Other threads may be reading the old dict. If one replaces it meanwhile, that only costs a refusal.
            self._lessons[number] = dict.fromkeys(list(known | subjects)[-MOST_REMEMBERED:])
            if not known:
                row = ADJUSTMENTS[number]
                log.log(row.level, "%s refused a request, and is now asked %s.", self._model_id, row.instead)

    def _encoded(self, trial: Lessons) -> Encoded:
        draft = self._draft
        for number in sorted({*self._lessons, *trial}):
            row, known, new = ADJUSTMENTS[number], self._lessons.get(number, ()), trial.get(number, ())
            if refused := {each for each in row.about(self._draft) if each in known or each in new}:
                draft = row.change(draft, refused)
        encoded = self._encode(draft.request, draft.settings)
        for edit in draft.edits:
            edit(encoded.body)
        return encoded
