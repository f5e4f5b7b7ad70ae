"""Whether an input is read whole or in parts, and where it is cut."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from codeagent.core import attachments
from codeagent.core.actions import Io, Steps
from codeagent.core.effects import Compute, Emit, Flow
from codeagent.core.errors import ErrorCode, ModelError, ReplyCutOff
from codeagent.core.events import Retry
from codeagent.core.history import ASSUMED_CONTEXT_WINDOW, estimate_tokens
from codeagent.core.hooks import call_hook
from codeagent.core.messages import Message, Pdf, Text, input_start
from codeagent.core.run import Run
from codeagent.documents.cutting import SMALLEST_PART, Passages, Span

T = TypeVar("T")

# In tokens.
LARGEST_PART = 12_000  # The answer to a larger part tends to outgrow the limit on a reply.
ROOM_FOR_NOTE = 200

MOST_PAGES_SEEN = 10  # In a part, where the model is sent the pages themselves.


class Plan(NamedTuple):
    passages: Passages
    spans: list[Span]


def is_too_long(error: ModelError | ReplyCutOff) -> bool:
    return isinstance(error, ReplyCutOff) or error.code == ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED


@dataclass(frozen=True)
class LongInput:
    """An opening, and the place in it of the one PDF or text that may be cut."""

    messages: Sequence[Message]
    message: int
    position: int

    @property
    def source(self) -> Pdf | str:
        part = self.messages[self.message].parts[self.position]
        assert isinstance(part, Pdf | Text)
        return part if isinstance(part, Pdf) else part.text

    @property
    def name(self) -> str:
        return "The input" if isinstance(self.source, str) else self.source.name

    @property
    def is_lone_text(self) -> bool:
        asked = self.messages[input_start(self.messages) :]
        return isinstance(self.source, str) and sum(len(each.parts) for each in asked) == 1

    def around(self, *parts: Pdf | Text) -> list[Message]:
        """The opening with these parts in place of the source."""
        messages, own = list(self.messages), self.messages[self.message].parts
        messages[self.message] = Message.user(*own[: self.position], *parts, *own[self.position + 1 :])
        return messages

    def read(self, run: Run, whole: Flow[T], in_parts: Callable[[Plan], Flow[T]], *, reply_grows: bool) -> Flow[T]:
        """`whole`, unless the input is too long for the model or, with `reply_grows`, the reply is."""
        if run.session.began_before(3):
            return (yield from whole)
        plan = None
        # A stored run records even that it had no plan, so that it replays on a model with another window.
        if run.session.journal_format is not None or not self._fits(run):
            plan = yield from self._planned(run, was_refused=False)
        if plan is None:
            try:
                return (yield from whole)
            except (ModelError, ReplyCutOff) as error:
                may_help = reply_grows if isinstance(error, ReplyCutOff) else is_too_long(error)
                if not may_help or (plan := (yield from self._planned(run, was_refused=True))) is None:
                    raise
            yield from Emit(Retry(f"{self.name} is too long to read at once; reading it in parts.", reset=True))
            run.log.failed_roles.discard("main")  # It was not the model that failed.
            run.log.has_last_word = False  # A thread must not keep the reply that was cut off.
        return (yield from in_parts(plan))

    def _fits(self, run: Run) -> bool:
        """Earlier turns do not count, since they are shortened to make room."""
        earlier = set(map(id, run.history.messages))
        messages, model = [each for each in self.messages if id(each) not in earlier], run.model()
        return any(attachments.fits(messages, form, model) for form in ("text", attachments.best_form(model)))

    def _planned(self, run: Run, *, was_refused: bool) -> Flow[Plan | None]:
        def plan(*_: object) -> Steps[str | None]:
            return (
                (yield from Io(partial(self._plan, run, was_refused))) if was_refused or not self._fits(run) else None
            )

        if (recorded := (yield from call_hook(run, "parts", plan))) is None:
            return None
        by_page, spans = json.loads(recorded)
        passages = yield from Compute(partial(Passages, self.source, by_page=by_page))
        return Plan(passages, [Span(*each) for each in spans])

    def _plan(self, run: Run, was_refused: bool) -> str | None:
        source, model = self.source, run.model()
        if isinstance(source, Pdf):
            attachments.require_readable(source, model)
        if acting := [name for name in run.tools if run.has_side_effects(name)]:
            if not was_refused:
                return None
            raise ModelError(
                f"{self.name} is too long for {model.id} to read at once, and in parts each might call {acting[0]} "
                "anew. If that tool changes nothing, mark it with side_effects=False. Otherwise use a larger model.",
                code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED,
            )
        window = min(each.context_window or ASSUMED_CONTEXT_WINDOW for each in run.models.values())
        free = window - estimate_tokens(self.around()) - ROOM_FOR_NOTE
        room = min(free * 2 // 5, LARGEST_PART)  # The rest is for the reply, which may repeat every word, and a retry.
        if room < SMALLEST_PART:
            return None
        by_page = False
        if isinstance(source, Pdf) and (form := attachments.best_form(model)) != "text":
            pages = free * 2 // 3 // max(attachments.page_tokens(text, form) for text in source.texts)
            if by_page := pages >= 2 or bool(source.scans):
                room = min(pages, MOST_PAGES_SEEN)
        passages = Passages(source, by_page=by_page)
        if len(spans := passages.cut(passages.whole, room)) == 1:
            spans = passages.smaller(passages.whole)
        return json.dumps([by_page, spans]) if len(spans) > 1 else None
