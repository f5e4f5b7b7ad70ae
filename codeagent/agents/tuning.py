"""Instructions and examples that are added to an agent's own, and the file that holds them."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self

from codeagent.core.errors import AgentError, ConfigurationError
from codeagent.core.history import estimate_tokens, room_for_history
from codeagent.core.jsonable import jsonable_for_a_model
from codeagent.core.messages import Message
from codeagent.core.run import Run
from codeagent.core.text import clip
from codeagent.search import Index

FORMAT = 1
_QUOTES = re.compile(r"[\"'`\u00ab\u00bb\u2018-\u201f]")
# Marks that belong to a number or a sum stay: 1.5 is not 15, and 3 - 2 is not 3 2.
_PUNCTUATION = re.compile(
    r"[.,;:!?\u00a1\u00bf\u060c\u061f\u0964\u3001\u3002](?!\d)|[-\u2010-\u2015](?!\s?\d)|(?<!\d)\)|\((?![-\d])"
)


class NoExamples(ConfigurationError):
    """The agent is of a kind that cannot be shown any."""


class Tunable(Protocol):
    name: str

    def input_messages(self, input: Any, run: Run) -> list[Message]: ...

    def example_reply(self, output: Any, run: Run) -> Message: ...


@dataclass(frozen=True)
class Tuning:
    """`instructions` follow the agent's own prompt. `examples` are pairs of an input and its output, kept as JSON data.

    Each input is shown its `nearest` examples, or with None all of them, but never one with that very input.
    """

    instructions: str = ""
    examples: Sequence[tuple[Any, Any]] = ()
    nearest: int | None = None
    note: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.instructions, str):
            raise ConfigurationError(f"A tuning's instructions are text, not a {type(self.instructions).__name__}.")
        try:
            rows = jsonable_for_a_model(list(self.examples))
            if others := [row for row in rows if not isinstance(row, list)]:  # A dict would unpack into its keys.
                raise TypeError(f"{clip(repr(others[0]), 100)} is no pair")
            pairs = tuple((input, output) for input, output in rows)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"Examples are pairs of an input and its output, as data: {error}.") from None
        if not (self.nearest is None or (type(self.nearest) is int and self.nearest > 0)):
            raise ConfigurationError(f"nearest={self.nearest!r} would show no example; give a whole number, 1 or more.")
        object.__setattr__(self, "examples", pairs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tuning, (self.instructions, self.examples, self.nearest, self.note)  # Without the index.

    def __repr__(self) -> str:
        return f"<Tuning of {len(self.examples):,} examples and the instructions {clip(self.instructions, 60)!r}>"

    def turns_for(self, agent: Tunable, input: Any, run: Run) -> list[Message]:
        """The examples for this input, the nearest last. One that does not fit the model's context is left out."""
        if not self.examples:
            return []
        (index, wordings), own, count = self._lookup, wording(input), self.nearest or len(self.examples)
        found = (at for at, _ in index.search(own, count + wordings.count(own))) if self.nearest else ()
        others = (at for at in dict.fromkeys(chain(found, range(len(wordings)))) if wordings[at] != own)
        shown, room = [], room_for_history(run.models.values(), run.history.messages)
        for at in islice(others, count):
            if (size := estimate_tokens(turns := example_turns(agent, *self.examples[at], run))) <= room:
                shown.append(turns)
                room -= size
        return list(chain.from_iterable(reversed(shown) if self.nearest else shown))

    @cached_property
    def _lookup(self) -> tuple[Index[int], list[str]]:
        wordings = [wording(input) for input, _ in self.examples]
        return Index(dict(enumerate(wordings))), wordings

    def to_dict(self) -> dict[str, Any]:
        head = {"codeagent_tuning": FORMAT, "note": self.note, "nearest": self.nearest}
        examples = [{"input": input, "output": output} for input, output in self.examples]
        return head | {"instructions": self.instructions.split("\n") if self.instructions else [], "examples": examples}

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        match data:
            case {"codeagent_tuning": found} if found != FORMAT:
                raise ConfigurationError(
                    f"It has format {found}, and this codeagent reads {FORMAT}. Upgrade codeagent."
                )
            case {"codeagent_tuning": _, "instructions": [*lines], "examples": [*rows], "nearest": nearest} if all(
                isinstance(line, str) for line in lines
            ) and all(isinstance(row, dict) and row.keys() == {"input", "output"} for row in rows):
                pairs = [(row["input"], row["output"]) for row in rows]
                return cls("\n".join(lines), pairs, nearest, str(data.get("note", "")))
        raise ConfigurationError(
            "A tuning has the keys codeagent_tuning, nearest, instructions (a list of lines) and examples "
            "(each with input and output)."
        )

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        try:
            return cls.from_dict(json.loads(Path(path).expanduser().read_text("utf-8-sig")))
        except (OSError, ValueError, RecursionError, ConfigurationError) as error:
            raise ConfigurationError(f"Cannot read {path} as a tuning. {getattr(error, 'strerror', error)}") from None

    def save(self, path: str | PathLike[str]) -> Path:
        """One example or line of instructions to a line, so that a diff can be read. Only a tuning is overwritten."""
        from codeagent.data.saving import write_file

        def written(value: Any) -> str:
            if value and isinstance(value, list):
                return "[\n" + ",\n".join(f"    {json.dumps(each, ensure_ascii=False)}" for each in value) + "\n  ]"
            return json.dumps(value, ensure_ascii=False)

        if Path(path).expanduser().exists():
            self.load(path)
        text = ",\n".join(f'  "{key}": {written(value)}' for key, value in self.to_dict().items())
        return write_file(Path(path), f"{{\n{text}\n}}\n".encode(errors="backslashreplace"), overwrite=True)


def as_tuning(given: object) -> Tuning:
    if not isinstance(given, Tuning | str | PathLike):
        raise ConfigurationError(f"tuning= takes a Tuning or the path of its file, not a {type(given).__name__}.")
    return given if isinstance(given, Tuning) else Tuning.load(given)


def example_turns(agent: Tunable, input: Any, output: Any, run: Run) -> list[Message]:
    try:
        return [*agent.input_messages(input, run), agent.example_reply(output, run)]
    except AgentError as error:
        raise ConfigurationError(
            f"The example for {clip(repr(input), 200)} does not fit {agent.name}. {error.message}"
        ) from None


def wording(input: Any) -> str:
    """An input's values as text. Inputs that differ only in letter case, spacing or punctuation have the same."""

    def words(data: Any) -> str:
        parts = [data[key] for key in sorted(data)] if isinstance(data, dict) else data
        return " ".join(map(words, parts)) if isinstance(parts, list) else str(data)

    try:
        text = words(jsonable_for_a_model(input))
    except ValueError:
        text = repr(input)
    return " ".join(_PUNCTUATION.sub(" ", _QUOTES.sub("", unicodedata.normalize("NFKC", text).casefold())).split())
