"""The flows that read the parts of a long input, and put together what they give."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from codeagent.core.effects import Compute, Emit, Flow, Parallel, Within
from codeagent.core.errors import ModelError, NoAnswer, ParseError, ReplyCutOff
from codeagent.core.events import Retry
from codeagent.core.messages import Message, Pdf, Text
from codeagent.core.run import Run
from codeagent.core.text import clip
from codeagent.documents.cutting import Pages, Passages, Span
from codeagent.documents.long_input import LongInput, is_too_long
from codeagent.documents.merge import Conflict, joined, with_unwritten_marked
from codeagent.documents.partial import Place
from codeagent.typed.context import as_in_format

AT_ONCE = 8
ROUND = 32  # A part that fails ends the run after its round, so that not all the others are paid for.

_EXCERPT = "This is only an excerpt of a long document, and the rest is read separately. "
_VALUES = (
    "Copy only values that are written in this excerpt. For a key whose value is not written here, give null, "
    "whatever its type. Never count, add up or guess. In a list, give every item in order, repeats included, or [] "
    "if there is none. If an item is cut off at the start or the end, give what is shown of it.\n"
)
_AGAIN = "An earlier reading was refused. {}\n"
# It names no item, or a model might copy that, and the readings would only seem to agree.
_OTHER_ITEMS = "It did not have exactly the items that are written here."
_GIVE_WHAT_THERE_IS = "The rest may be in other excerpts. Reply with whatever this one has, and null for all else."
_NOTES = (
    "Do not answer the request yet. Only list the facts in this excerpt that an answer needs, with exact names and "
    "figures, and their pages. Never mention what is missing. If there are none, write: Nothing.\n"
)
_NOTED = (
    "A long document was read in excerpts, and these are the notes on each. What one excerpt lacks may be in "
    "another, so use the facts from all of them.\n"
)


@dataclass(frozen=True)
class _PartReader(ABC):
    """`ask` gets a part's run, its messages and the text that it may quote."""

    input: LongInput
    passages: Passages
    ask: Callable[[Run, list[Message], Pages], Flow[Any]]
    retries: int

    @abstractmethod
    def merged(self, spans: Sequence[Span], run: Run, objection: str = "") -> Flow[Any]:
        """What these parts give together. `objection` is why an earlier reading was refused."""

    @abstractmethod
    def _asked(self, part: Pdf | Text, span: Span, objection: str, run: Run) -> Flow[Any]: ...

    def _read_all(self, objections: Mapping[Span, str], run: Run) -> Flow[dict[Span, Any]]:
        # The parts' replies are not the answer, so they are not streamed. Each keeps a dialogue of its own.
        quiet = run.child(session=replace(run.session, streaming=False))
        runs = {span: quiet.child(log=run.log.part()) for span in objections}
        run.budget.allow_model_calls(len(runs) * (self.retries + 2))
        flows = [iter(Within(each, self._read(span, objections[span], each))) for span, each in runs.items()]
        data = []
        try:
            for start in range(0, len(flows), ROUND):
                data += yield from Parallel(flows[start : start + ROUND], limit=AT_ONCE)
            return dict(zip(runs, data, strict=True))
        finally:
            for each in runs.values():
                run.log.add(each.log)

    def _read(self, span: Span, objection: str, run: Run) -> Flow[Any]:
        part = yield from Compute(partial(self.passages.part, span))
        try:
            return (yield from self._asked(part, span, objection, run))
        except (ModelError, ReplyCutOff) as error:
            if not is_too_long(error) or len(smaller := self.passages.smaller(span)) == 1:
                raise
        yield from Emit(Retry(f"The part with {self.passages.where(span)} is too long; reading it in smaller ones."))
        return (yield from self.merged(smaller, run, objection))


@dataclass(frozen=True)
class ValueReader(_PartReader):
    """Each part gives JSON data for the answer's type, whose root is `place`."""

    place: Place

    def merged(self, spans: Sequence[Span], run: Run, objection: str = "") -> Flow[Any]:
        """A seam whose readings differ is read again, with its neighbours, once."""
        seams = [Span(right.start, left.end) for left, right in itertools.pairwise(spans)]
        wanted = [each for pair in itertools.zip_longest(spans, seams) for each in pair if each]
        data = yield from self._read_all(dict.fromkeys(wanted, objection), run)
        join = partial(as_in_format, run.session.journal_format, self._joined, spans, seams, data)
        whole, doubts = yield from Compute(join)
        if doubts and self.retries:
            data |= yield from self._read_all(dict.fromkeys(doubts, _OTHER_ITEMS), run)
            whole, doubts = yield from Compute(join)
        if doubts:
            raise self._conflict(next(iter(doubts.values())))
        return whole

    def _asked(self, part: Pdf | Text, span: Span, objection: str, run: Run) -> Flow[Any]:
        note = _EXCERPT + _VALUES + (objection and _AGAIN.format(clip(objection, 400)))
        messages, pages = self.input.around(part, Text(note)), self.passages.pages(span)
        for _ in range(2):
            try:
                data = yield from self.ask(run, messages, pages)
            except NoAnswer:  # It may lack only the invoice's number, say, and have many of its lines.
                messages.append(Message.user(_GIVE_WHAT_THERE_IS))
            else:
                has_scans = isinstance(part, Pdf) and part.scans
                return data if has_scans else with_unwritten_marked(data, "\n".join(pages.values()))
        return None

    def _joined(
        self, spans: Sequence[Span], seams: Sequence[Span], data: Mapping[Span, Any]
    ) -> tuple[Any, dict[Span, str]]:
        whole = data[spans[0]]
        doubts: dict[Span, str] = {}
        for left, seam, right in zip(spans, seams, spans[1:], strict=False):
            text = "\n".join(self.passages.pages(seam).values())
            try:
                whole = joined(whole, data[seam], data[right], self.place, text)
            except Conflict as conflict:
                reason = f"{conflict} ({self.passages.where(seam if conflict.at_seam else right)})."
                if not conflict.at_seam:
                    raise self._conflict(reason) from None
                doubts |= dict.fromkeys((left, seam, right), reason)
                whole = data[right]  # Going on finds the other seams in doubt.
        return whole, doubts

    def _conflict(self, reason: str) -> ParseError:
        return ParseError(
            f"{self.input.name} was read in parts, and they conflict: {reason} If it holds several such values, ask "
            "for a list. If the answer takes the whole at once, as a summary does, use a model with a larger context."
        )


class NoteReader(_PartReader):
    """Each part gives notes in prose. Those cannot be compared, so the parts are read without their overlap."""

    def opening_with_notes(self, spans: Sequence[Span], run: Run) -> Flow[list[Message]]:
        return self.input.around(Text(_NOTED + (yield from self.merged(spans, run))))

    def merged(self, spans: Sequence[Span], run: Run, objection: str = "") -> Flow[str]:
        cuts = [*(each.start for each in spans), spans[-1].end]
        notes = yield from self._read_all({Span(*each): "" for each in itertools.pairwise(cuts)}, run)
        return "".join(f"[{self.passages.where(span)}]\n{text.strip()}\n" for span, text in notes.items())

    def _asked(self, part: Pdf | Text, span: Span, objection: str, run: Run) -> Flow[Any]:
        messages = self.input.around(part)
        messages[-1] = Message.user(*messages[-1].parts, f"\n{_EXCERPT}{_NOTES}")
        return self.ask(run, messages, self.passages.pages(span))
