"""All that a CodeAgent's loop needs to know of the language that its runtime runs."""

from __future__ import annotations

import builtins
import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from codeagent.agents.code import blocks
from codeagent.agents.code.attempts import fenced
from codeagent.agents.code.syntax import names_bound, names_read, parse, parse_quietly
from codeagent.core.errors import ErrorCode
from codeagent.core.execution import ExecutionError
from codeagent.core.run import Run
from codeagent.typed.output import OutputType


class Language(ABC):
    """`name` is the runtime's `language`, and the label of a Markdown block."""

    name: str

    @abstractmethod
    def find_code(self, reply: str) -> str | None:
        """The code in a model's reply, as one piece."""

    @abstractmethod
    def find_prose(self, reply: str) -> str:
        """What the reply says beside its code."""

    @abstractmethod
    def completed(self, code: str, defined: Collection[str], output: OutputType[Any] | None) -> str:
        """The code with what it takes for granted, such as a usual import. The `defined` names exist already."""

    @abstractmethod
    def syntax_error(self, code: str) -> ExecutionError | None: ...

    @abstractmethod
    def join(self, pieces: Sequence[str]) -> str:
        """Pieces that ran one after another, as one script."""

    @abstractmethod
    def names_defined(self, code: str) -> set[str]: ...

    def worded(self, prompt: str) -> str:
        return prompt.format(language=self.name.capitalize(), label=self.name)

    def fenced(self, code: str) -> str:
        return fenced(code, self.name)


_TAKEN_FOR_GRANTED = {
    "pd": "import pandas as pd",
    "np": "import numpy as np",
    "pl": "import polars as pl",
    "plt": "import matplotlib.pyplot as plt",
    "NoAnswer": "class NoAnswer(Exception): ...",
    "NeedsClarification": "class NeedsClarification(Exception): ...",
}


class Python(Language):
    name = "python"

    def find_code(self, reply: str) -> str | None:
        return blocks.find_code(reply)

    def find_prose(self, reply: str) -> str:
        return blocks.find_prose(reply)

    def completed(self, code: str, defined: Collection[str], output: OutputType[Any] | None) -> str:
        tree = parse_quietly(code)
        if tree is None or "__future__" in code:
            return code
        unbound = names_read(tree).difference(names_bound(tree), defined, dir(builtins))
        definitions = _TAKEN_FOR_GRANTED | {name: f"{name} = dict" for name in record_names(output)}
        return "\n".join([*(line for name, line in definitions.items() if name in unbound), code])

    def syntax_error(self, code: str) -> ExecutionError | None:
        try:
            parse(code, compiles=True)
        except SyntaxError as error:
            text = "".join(traceback.format_exception_only(error))
            line = getattr(error, "lineno", None)
            return ExecutionError(ErrorCode.SANDBOX_EXECUTION_FAILED, type(error).__name__, str(error), text, line)
        return None

    def join(self, pieces: Sequence[str]) -> str:
        script = "\n\n".join(pieces)
        if len(pieces) == 1 or "__future__" not in script:
            return script
        lines = script.split("\n")
        # Only a script's first lines may import from `__future__`.
        return "\n".join(sorted(lines, key=lambda line: not line.startswith("from __future__ import ")))

    def names_defined(self, code: str) -> set[str]:
        return names_bound(tree) if (tree := parse_quietly(code)) else set()


PYTHON = Python()
_LANGUAGES: dict[str, Language] = {PYTHON.name: PYTHON}


def language_of(run: Run) -> Language:
    return _LANGUAGES[run.runtime.language] if run.runtime else PYTHON


def record_names(output: OutputType[Any] | None) -> list[str]:
    """The classes of the output type. They do not exist in the sandbox, where a dict will do for each."""
    schemas = {output.name: output.json_schema, **output.json_schema.get("$defs", {})} if output else {}
    return [name for name, schema in schemas.items() if isinstance(schema, dict) and "properties" in schema]
