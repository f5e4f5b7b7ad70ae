"""The earlier turns of a thread or a conversation, and the rule for how many of them a model is shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, tee
from typing import NamedTuple

from codeagent.core.messages import Image, Message, Part, Pdf, Text, ToolCall, ToolResult
from codeagent.core.model import Model
from codeagent.core.text import clip, paragraphs

ASSUMED_CONTEXT_WINDOW = 32_000
BYTES_PER_TOKEN = 3  # Fewer than in most text, so that an estimate errs on the high side.
TOKENS_PER_PART = 8
TOKENS_PER_IMAGE = 1600
TOKENS_PER_PAGE = 2400  # Providers read a page of a PDF both as an image and as text.
SHARE = 4  # A summary, and a turn that has to be shortened, each get this fraction of the room for history.
MOST_EFFECTS_LISTED = 20
QUESTION_EXCERPT, ANSWER_EXCERPT = 1000, 200  # Characters of each turn that go into a summary.
SHORTEST_TEXT = 8 * TOKENS_PER_PART  # A turn or a summary that is cut to fewer tokens says nothing.

_WITHHELD = "(The answer is not shown, because the data is private.)"


class SideEffect(NamedTuple):
    """A call that may have changed something. `text` has its arguments and its result."""

    name: str
    text: str


@dataclass(frozen=True)
class Turn:
    """One question and all that came of it, so that a cut between turns never parts a call from its result.

    `messages` are what a model is shown. The other fields say the same for programs: the `code` that the model wrote,
    the `answer` that this code gave, and the side `effects`. `question` is the user's own words, if the first message
    holds more than those. The messages of a `private` turn hold no value of the data. In a team's thread, `speaker` is
    the member who had the conversation when the turn ended.
    """

    messages: tuple[Message, ...]
    question: str | None = None
    code: str = ""
    answer: str = ""
    effects: tuple[SideEffect, ...] = ()
    private: bool = False
    speaker: str = ""

    @cached_property
    def tokens(self) -> int:
        return estimate_tokens(self.messages)

    @property
    def asked(self) -> str:
        return "".join(each.text for each in self.messages[:1]) if self.question is None else self.question

    @property
    def effects_note(self) -> str:
        lines = [f"{each.name}(...)" if self.private else each.text for each in self.effects[-MOST_EFFECTS_LISTED:]]
        if (earlier := len(self.effects) - len(lines)) > 0:
            lines.insert(0, f"({earlier:,} earlier calls of {', '.join(dict.fromkeys(n for n, _ in self.effects))})")
        return "\n".join(["These calls were made, so do not make them again unasked:", *lines]) if lines else ""

    def answered(self, text: str) -> Turn:
        """With `text` and the side effects as its last reply."""
        earlier = [each for each in self.messages if each.role != "system"]
        if earlier and earlier[-1].role == "assistant":
            earlier.pop()
        return replace(self, messages=(*earlier, Message.assistant(paragraphs(text, self.effects_note))))

    def abridged(self) -> Turn:
        """With only its question, the text of its last reply and its side effects."""
        if len(self.messages) <= 2:
            return self
        return replace(self, messages=self.messages[:1]).answered(self.messages[-1].text)

    def shortened(self, tokens: int) -> Turn:
        """Abridged, and if need be without its images and the middle of its texts."""
        if (turn := self.abridged()).tokens <= tokens:
            return turn
        texts = ((each.role, clipped_to_tokens(_words(each), tokens // 2) or "(an image)") for each in turn.messages)
        return replace(turn, messages=tuple(Message(role, (Text(text),)) for role, text in texts))

    def for_private_agent(self) -> Turn:
        if self.private:
            return self
        asked = Message.user(self.asked or "(An earlier question.)")
        return Turn((asked,), effects=self.effects, private=True, speaker=self.speaker).answered(_WITHHELD)


@dataclass(frozen=True, slots=True)
class Summary:
    """Stands for turns 1 to `through`. The `first` question is kept in its own words, since it often sets rules."""

    through: int = 0
    first: str = ""
    text: str = ""

    def extended(self, turns: Sequence[Turn], through: int) -> Summary:
        """With excerpts of `turns`, which are the first of all if it has none yet."""
        first, lines = self.first if self.through else turns[0].asked, [self.text]
        for number, turn in enumerate(turns, self.through + 1):
            lines.append(_excerpt(turn, turn.asked if number > 1 else "(the first message)"))
        return Summary(through, first, "\n".join(filter(None, lines)))

    def amended(self, turn: Turn) -> Summary:
        """With news of a turn that was unfinished when it was summarised."""
        return replace(self, text=f"{self.text}\nThis earlier turn has since gone on:\n{_excerpt(turn, turn.asked)}")

    def room_for_text(self, room: int) -> int:
        """The tokens that `text` may take in a history of `room` tokens. In a small one, `first` goes before it."""
        share = room // SHARE - 6 * TOKENS_PER_PART
        return share - min(text_tokens(self.first), max(share // 2, min(share, SHORTEST_TEXT)))

    def in_words(self, room: int) -> str:
        if not self.through or room // SHARE <= 6 * TOKENS_PER_PART:
            return ""
        tokens = self.room_for_text(room)
        first = clipped_to_tokens(self.first, room // SHARE - 4 * TOKENS_PER_PART - tokens)
        rest = clipped_to_tokens(self.text, tokens)
        return f"My first message, which still applies:\n{first}\n\nA summary of what followed:\n{rest}"


@dataclass(frozen=True, slots=True)
class Window:
    """Turns `first` to `last`, counted from 1, as they fit in `room` tokens.

    With `abridged`, the first has only its question and its answer. The `shortened` ones were too long to show whole.
    """

    first: int
    last: int
    abridged: bool = False
    shortened: tuple[int, ...] = ()
    room: int = 0

    @classmethod
    def fitting(
        cls, last: int, sizes: Iterable[int], room: int, turn: Callable[[int], Turn], *, has_summary: bool
    ) -> Window:
        """The latest turns that fit, beside a summary if any are left out.

        `sizes` go back from turn `last`, and are read only as far as needed.
        """
        sizes, sizes_again = tee(sizes)
        if not has_summary and (window := cls._within(last, sizes, room, room, turn)).first == 1:
            return window
        return cls._within(last, sizes_again, room - room // SHARE, room, turn)

    @classmethod
    def _within(cls, last: int, sizes: Iterable[int], left: int, room: int, turn: Callable[[int], Turn]) -> Window:
        share, shortened = room // SHARE, []
        for number, tokens in zip(range(last, 0, -1), sizes, strict=False):
            if tokens > left >= share >= SHORTEST_TEXT:
                shortened.append(number)
                tokens = turn(number).shortened(share).tokens
            elif tokens > left:
                abridged = turn(number).abridged().tokens <= left
                return cls(number if abridged else number + 1, last, abridged, tuple(shortened), room)
            left -= tokens
        return cls(1, last, False, tuple(shortened), room)

    def history(self, turns: Iterable[Turn], summary: Summary) -> History:
        """`turns` are those from `first` to `last`."""
        shown = [
            each.shortened(self.room // SHARE) if number in self.shortened else each
            for number, each in enumerate(turns, self.first)
        ]
        if self.abridged and shown:
            shown[0] = shown[0].abridged()
        return History(tuple(shown), summary, self.room, len(self.shortened) + self.abridged)


@dataclass(frozen=True)
class History:
    """`turns` follow those in the `summary`, and together they fit in `room` tokens. `shortened` counts cut turns.

    `note` is anything else that the model should know of the summarised turns.
    """

    turns: tuple[Turn, ...] = ()
    summary: Summary = Summary()
    room: int = 0
    shortened: int = 0
    note: str = ""

    @cached_property
    def messages(self) -> tuple[Message, ...]:
        preface = paragraphs(self.summary.in_words(self.room), self.note)
        lead = (Message.user(preface), Message.assistant("Understood.")) if preface else ()
        return (*lead, *(message for turn in self.turns for message in turn.messages))

    @property
    def tokens(self) -> int:
        return sum(turn.tokens for turn in self.turns)

    def reworded(self, messages: Sequence[Message]) -> History:
        """As an interceptor has left its `messages`. Nothing is kept of the earlier words, which it may have hidden."""
        if tuple(messages) == self.messages:
            return self
        rest = iter(messages)
        lead = tuple(islice(rest, len(self.messages) - sum(len(turn.messages) for turn in self.turns)))
        turns = [
            Turn(tuple(islice(rest, len(turn.messages))), effects=turn.effects, private=True) for turn in self.turns
        ]
        return History((Turn(lead), *turns) if lead else tuple(turns), room=self.room)

    def within(self, room: int) -> History:
        """The latest turns that fit in `room` tokens, with the others added to the summary."""
        turns, summary = self.turns, self.summary
        sizes = (each.tokens for each in reversed(turns))
        window = Window.fitting(len(turns), sizes, room, lambda at: turns[at - 1], has_summary=bool(summary.through))
        if older := turns[: window.first - 1]:
            summary = summary.extended(older, summary.through + len(older))
        return replace(window.history(turns[len(older) :], summary), note=self.note)


def _words(message: Message) -> str:
    """A model that is not told that a document is gone would answer as if it still had it."""
    pdfs = (part.name for part in message.parts if isinstance(part, Pdf))
    return paragraphs(
        *(f"({name} is too long to keep. To consult it, ask for it again.)" for name in pdfs), message.text
    )


def _excerpt(turn: Turn, asked: str) -> str:
    answer = clip(turn.answer or "".join(each.text for each in turn.messages[-1:]), ANSWER_EXCERPT)
    return f"User: {clip(asked, QUESTION_EXCERPT)}\nYou: {answer}\n{turn.effects_note}".rstrip()


def room_for_history(models: Iterable[Model], fixed: Iterable[Message] = ()) -> int:
    """Half of the context, less the `fixed` messages. The other half is left for the tools' traffic and the reply.

    A long input takes from that other half first, so that it does not crowd out all history.
    """
    window = min((each.context_window or ASSUMED_CONTEXT_WINDOW for each in models), default=ASSUMED_CONTEXT_WINDOW)
    return max(window // 2 - estimate_tokens(fixed), window // 8)


def text_tokens(text: str) -> int:
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN


def clipped_to_tokens(text: str, tokens: int) -> str:
    """The head and tail of a text, as a message part of at most about this many tokens."""
    if text_tokens(text) + TOKENS_PER_PART <= tokens:
        return text
    # Counted in bytes, since the ends may be in another script than the middle.
    data, half = text.encode(errors="replace"), max(tokens - 3 * TOKENS_PER_PART, 0) * BYTES_PER_TOKEN // 2
    ends = data[:half], data[len(data) - half :]
    return clip(text, 2 * min(len(end.decode(errors="ignore")) for end in ends))


def estimate_tokens(messages: Iterable[Message]) -> int:
    return sum(TOKENS_PER_PART + _tokens(part) for message in messages for part in message.parts)


def _tokens(part: Part) -> int:
    if isinstance(part, Image):
        return TOKENS_PER_IMAGE
    if isinstance(part, Pdf) and part.texts:  # In its shortest form. A model gets a longer one only if there is room.
        return sum(text_tokens(text) + TOKENS_PER_PART for text in part.texts) + TOKENS_PER_IMAGE * len(part.scans)
    if isinstance(part, Pdf):
        return TOKENS_PER_PAGE * part.pages
    text = part.arguments if isinstance(part, ToolCall) else part.content if isinstance(part, ToolResult) else part.text
    return text_tokens(text)
