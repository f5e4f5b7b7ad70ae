"""All that a CodeAgent's loop needs to know of the language that its runtime runs."""

from __future__ import annotations

import builtins
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from codeagent.agents import prompts
from codeagent.agents.code import blocks
from codeagent.agents.code.attempts import fenced
from codeagent.agents.code.provenance import YEARS
from codeagent.agents.code.syntax import names_bound, names_bound_in, names_read, parse, parse_quietly
from codeagent.core.errors import ConfigurationError, ErrorCode, ParseError
from codeagent.core.execution import ExecutionError
from codeagent.core.run import Run
from codeagent.typed.convert import convert
from codeagent.typed.output import OutputType
from codeagent_guest.languages.engine import NEXT_STEP

LARGE_TABLE = "A table that is too large for the sandbox's memory (--memory raises that)"


class Language(ABC):
    """`name` is the runtime's `language`, and the label of a Markdown block."""

    name: str
    title: str
    comment: str
    suffix: str
    looking: re.Pattern[str]  # Code that is meant to show the model something.
    look = ""  # Added to code whose last value must be seen, whether or not it is an answer.
    wording: ClassVar[Mapping[str, str]] = {}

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

    def outline(self, code: str, inputs: Collection[str]) -> str:
        """Python that reads the same inputs and holds the same constants, for the checks that read code."""
        return code

    def settings_in(self, code: str) -> str:
        """The numbers and labels that the code works with, where its outline does not tell them from its words."""
        return ""

    def described(self, symbols: str) -> str:
        """The descriptions of symbols, which are written in Python's terms."""
        return symbols

    def shaped(self, value: Any, output: OutputType[Any] | None) -> Any:
        return value

    def worded(self, prompt: str) -> str:
        for usual, own in {"{language}": self.title, "{label}": self.name, **self.wording}.items():
            prompt = prompt.replace(usual, own)
        return prompt

    def refuse(self, features: Mapping[str, object]) -> None:
        """Of features that only Python has, raise for the first whose value is true."""
        if self is not PYTHON and (feature := next(filter(features.get, features), None)):
            raise ConfigurationError(f"{feature} needs Python, and cannot be used with {self.title}.")

    def check_name(self, script: str | Path) -> None:
        """A script must not be named as one of another language."""
        if (path := Path(script)).suffix.lower() in {each.suffix for each in LANGUAGES.values()} - {self.suffix}:
            raise ConfigurationError(f"The script is {self.title}. Name it {path.stem}{self.suffix}, not {path.name}.")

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
    name, title, comment, suffix = "python", "Python", "#", ".py"
    looking = re.compile(r"\bprint\(|\.(?:head|info|describe|unique)\(")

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
        return set(names_bound_in(code))


class _Engine(Language):
    """A language whose code is parsed only in the sandbox, since its parsers are native code."""

    labels: re.Pattern[str]
    bare: re.Pattern[str]  # A reply that is code, though it has no block.
    definition: re.Pattern[str]
    token: re.Pattern[str]  # A comment, a `text`, a label that is compared with, a `number` or a `word`.
    comparison: re.Pattern[str]  # Texts that are labels, with what stands before them.
    descriptions: ClassVar[Mapping[str, Any]]

    def find_code(self, reply: str) -> str | None:
        """Of several blocks, a short one quotes the code or imagines its output, and a later one corrects it."""
        found, prose = blocks.split(reply, self.labels)
        whole = [code for code in found if 2 * len(code) >= max(map(len, found))]
        return whole[-1] if whole else prose if self.bare.match(prose) else None

    def find_prose(self, reply: str) -> str:
        found, prose = blocks.split(reply, self.labels)
        return prose if found or not ("```" in reply or self.bare.match(prose)) else ""

    def completed(self, code: str, defined: Collection[str], output: OutputType[Any] | None) -> str:
        return code

    def syntax_error(self, code: str) -> ExecutionError | None:
        return None

    def join(self, pieces: Sequence[str]) -> str:
        return NEXT_STEP.join(pieces)

    def names_defined(self, code: str) -> set[str]:
        return set(self.definition.findall(code))

    def outline(self, code: str, inputs: Collection[str]) -> str:
        """The answer rests on the last step, and on those that share a name with it."""
        words: set[str] = set()
        constants: list[str | float] = []
        for number, piece in enumerate(reversed(code.split(NEXT_STEP))):
            tokens = list(self.token.finditer(piece))
            own = {word.lower() for each in tokens for word in re.findall(r"\w+", each["word"] or each["text"] or "")}
            if not number or own & words & {name.lower() for name in self.names_defined(code)} - {"result"}:
                words |= own
                constants += [re.sub(r"\$\{.*?}", "{}", each["text"][1:-1]) for each in tokens if each["text"]]
                # Without a parser, a short number or a year cannot be told from a setting.
                figures = (each["number"] for each in tokens if len((each["number"] or "").strip("0.")) > 2)
                constants += [figure for figure in map(float, figures) if figure not in YEARS]
        read = [
            name for name in inputs if name.lower() in words or any(w.startswith(f"{name.lower()}_") for w in words)
        ]
        conditions = re.sub("([=!]=)=", r"\1", code)  # Labels and joins are found in it as in a query.
        return f"query({conditions!r})\nresult = [{', '.join([*read, *map(repr, constants)])}]"

    def settings_in(self, code: str) -> str:
        tokens = (each for each in self.token.finditer(code) if not each[0].startswith((self.comment, "/*")))
        plain = (each[0] for each in tokens if not each["text"])
        return " ".join([*plain, *self.comparison.findall(code), *re.findall(r"\$\{.*?}", code)])

    def described(self, symbols: str) -> str:
        symbols = re.sub(r"(?m)^def .*", lambda line: re.sub(r"(?<=[( ])\*, ", "", line[0]), symbols)  # No keywords.
        for usual, own in self.descriptions.items():
            symbols = re.sub(usual, own, symbols, flags=re.MULTILINE)
        return symbols


_TABLE = r"^(\w+): (?:pandas|polars) DataFrame"
_NUMBER_OR_WORD = r"(?P<number>\d+(?:\.\d+)?)|(?P<word>[\w$]+)"


class JavaScript(_Engine):
    name, title, comment, suffix = "javascript", "JavaScript", "//", ".js"
    looking = re.compile(r"\bconsole\.")
    wording = prompts.IN_JAVASCRIPT
    labels = re.compile(r"(javascript|js|node)\b.*", re.IGNORECASE)
    bare = re.compile(r"((const|let|var) \w+|result) *=")
    definition = re.compile(r"(?m)(?:\b(?:const|let|var|function|class) +|^(?=\w+ *=))(\w+)")
    token = re.compile(
        rf"""//.*|/\*[\s\S]*?\*/|(?P<text>(["'`])(?:\\.|(?!\2)[^\\])*\2)|[=!]=+ *\d+|{_NUMBER_OR_WORD}"""
    )
    comparison = re.compile(r"""(?:[=!]=|(?:includes|With|Date)\(|\w\[|\bcase)\s*(?:'.*?'|".*?")""")
    descriptions: ClassVar = {
        _TABLE: r"\1: array of objects, one for each row of a table",
        r"^(\w+): dict\b": r"\1: object",
        r"^(\w+): (list|tuple|numpy array)\b": r"\1: array",
        r"^(\w+): \w+ Series(?=.*, indexed by)": r"\1: array of objects with the key 'value',",
        r"^(\w+): \w+ Series": r"\1: array",
        r"^(\w+: array .*?), indexed by": r"\1, which also have the key",
        r"^(\w+: array .*? the key) labels": r"\1 'index'",
        r"^(  .*?)datetime64\[.*?\]": r"\1time as text",
        r"^def (?=[\w.]+\()": "function ",
    }


class Sql(_Engine):
    name, title, comment, suffix = "sql", "SQL", "--", ".sql"
    look = "\n-- look"
    looking = re.compile(r"(?i)--\s*look\b")
    wording = prompts.IN_SQL
    labels = re.compile(r"(sql|duckdb)\b.*", re.IGNORECASE)
    bare = re.compile(r"(SELECT|WITH|CREATE)\s")
    definition = re.compile(r'(?i)\b(?:table|view|macro|variable|into|update)\s+(?:if not exists\s+)?"?(\w+)')
    token = re.compile(rf"--.*|/\*[\s\S]*?\*/|(?P<text>'[^']*')|(?<![<>])= *\d+|{_NUMBER_OR_WORD}")
    comparison = re.compile(r"(?i)(?:[=<>]|like|\b(?:in\s*\(|when|between|and|date|interval))(?:[\s,]*'[^']*')+")
    descriptions: ClassVar = {
        r"^(\w+): (?:list|tuple|set|numpy array|\w+ Series)\b": r"table \1 (plain items are in the column `value`)",
        _TABLE: r"table \1",
        r"^(table .*?), indexed by": r"\1, which also has the column",
        r"^(table .*? the column) labels": r"\1 'index'",
        r"^(\w+): ": r"getvariable('\1'): ",
        r"^def ([\w.]+)\(": lambda found: f"function {found[1].replace('.', '_')}(",
    }

    def shaped(self, value: Any, output: OutputType[Any] | None) -> Any:
        """For a dict, two columns are its keys and its values."""
        if output is None:
            if getattr(value, "shape", None) == (1, 1) and value.isna().iat[0, 0]:
                raise ParseError("The query gave NULL, which often comes from a filter that matches no rows.")
            return value
        rows, columns = value.shape
        if output.annotation in (int, float, str, bool) and (rows, columns) != (1, 1):
            raise ParseError(f"The query gave {rows:,} row(s) of {columns} column(s). It must give one row of one.")
        if (rows, columns) == (1, 1) and isinstance(cell := value.iat[0, 0], list | dict) and not _fits(value, output):
            return cell  # The query built the whole answer, as with list() or MAP.
        if output.json_schema.get("type") != "object" or "properties" in output.json_schema or columns != 2:
            return value
        if rows == 1 and value.columns[0] != "key" and _fits(value.to_dict("records")[0], output):
            raise ParseError(
                "One row of two columns could be one entry or two. Give a row for each entry, with the columns "
                "named key and value."
            )
        return value.set_index(value.columns[0]).iloc[:, 0]


def _fits(value: Any, output: OutputType[Any]) -> bool:
    try:
        convert(value, output)
    except ParseError:
        return False
    return True


PYTHON = Python()
LANGUAGES: dict[str, Language] = {each.name: each for each in (PYTHON, JavaScript(), Sql())}


def language_of(run: Run) -> Language:
    return LANGUAGES[run.runtime.language] if run.runtime else PYTHON


def record_names(output: OutputType[Any] | None) -> list[str]:
    """The classes of the output type. They do not exist in the sandbox, where a dict will do for each."""
    schemas = {output.name: output.json_schema, **output.json_schema.get("$defs", {})} if output else {}
    return [name for name, schema in schemas.items() if isinstance(schema, dict) and "properties" in schema]
