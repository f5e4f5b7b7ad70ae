"""A script with what it was written for, and its form as a file.

The file is parsed and never imported: the analysis in it runs only in a sandbox.

From the top: the question as a comment, the lines that read the inputs, the marker, the analysis, and the record.
In another language than Python, the record names the inputs' files, and all but the analysis is comments.
"""

from __future__ import annotations

import ast
import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any, Generic, TypeVar

from pydantic import ConfigDict, TypeAdapter

from codeagent.agents.code.columns import Columns
from codeagent.agents.code.language import LANGUAGES, PYTHON
from codeagent.agents.code.profile import Profile, TableProfile
from codeagent.agents.code.provenance import numbers_written
from codeagent.agents.code.syntax import names_read, parse, parse_quietly
from codeagent.core.errors import InputError
from codeagent.core.execution import READING_MARK
from codeagent.core.text import printable
from codeagent.data import Origin, ReadOptions
from codeagent.typed.convert import recorded_type
from codeagent.typed.output import OutputType

T = TypeVar("T")

FORMAT = 3  # Format 1 has no profile, and 2 no language. Python is still saved as 2, which more releases can read.
MARKER = "# ---- The analysis. You may edit it. ----"
RECORD_MARKER = "# ---- The record, for codeagent rerun. ----"
FOOTER = "print(result)"
_SEEDING = ("import random", "import numpy.random", "random.seed({})", "numpy.random.seed({})")


@dataclass(frozen=True)
class Script(Generic[T]):
    """`code` reads the symbols named in `inputs`, and begins with `setup`, the lines that load large files.

    Without `reads_result`, the answer is its last expression. `copied` are the numbers that the model took from the
    data's output. `origins`, `columns`, `profile` and `libraries` say what it was written for.
    """

    code: str
    inputs: tuple[str, ...] = ()
    output: OutputType[T] | None = None
    seed: int = 0
    reads_result: bool = True
    question: str = ""
    setup: str = field(default="", repr=False)
    copied: frozenset[float] = field(default=frozenset(), repr=False)
    origins: Mapping[str, Origin] = field(default_factory=dict, repr=False, compare=False)
    columns: Columns = field(default_factory=dict, repr=False, compare=False)
    profile: Profile = field(default_factory=dict, repr=False, compare=False)
    libraries: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    language: str = field(default="python", kw_only=True, repr=False)

    @property
    def outline(self) -> str:
        return LANGUAGES[self.language].outline(self.code, self.inputs)

    @property
    def analysis(self) -> str:
        """The code without its set-up."""
        return self.code.replace(self.setup, "", 1).strip("\n")


@dataclass
class _Record:
    __pydantic_config__ = ConfigDict(extra="forbid")

    format: int
    question: str
    inputs: list[str]
    type: str | None
    json_schema: dict[str, Any] | None
    reads_result: bool
    seed: int
    copied_numbers: list[float]
    libraries: dict[str, str]
    large_files: dict[str, dict[str, Any]]
    columns: dict[str, dict[str, str]]
    profile: dict[str, TableProfile] = field(default_factory=dict)
    language: str = "python"
    origins: dict[str, dict[str, Any]] = field(default_factory=dict)


def to_text(script: Script[Any]) -> str:
    language, code, reads_result = LANGUAGES[script.language], script.code, script.reads_result
    if language is PYTHON:
        code, reads_result = _naming_its_answer(code, reads_result)
    lines = code.split("\n")
    future = [line for line in lines if line.startswith("from __future__ import ")]
    output = script.output
    record = _Record(
        format=2 if language is PYTHON else FORMAT,
        question=script.question,
        inputs=list(script.inputs),
        type=output.name if output and output.annotation is not None else None,
        json_schema=output.json_schema if output else None,
        reads_result=reads_result,
        seed=script.seed,
        copied_numbers=sorted(script.copied & numbers_written(script.outline)),  # The others would give data away.
        libraries={
            name: version for name, version in script.libraries.items() if name in ("pandas", "numpy") or name in code
        },
        large_files={name: origin.options.to_dict() for name, origin in script.origins.items() if origin.as_path},
        columns={name: dict(columns) for name, columns in script.columns.items()},
        profile=dict(script.profile),
    )
    if language is not PYTHON:
        record.language, record.origins = language.name, {name: each.to_dict() for name, each in script.origins.items()}
        tail = [RECORD_MARKER, *(f"# {line}" for line in _record_lines(record))]
        above, below = (
            "\n".join(language.comment + line[1:] for line in each) for each in ([*_introduction(script), MARKER], tail)
        )
        return f"{above}\n{code}\n\n{below}\n"
    parts = [
        "\n".join(_introduction(script)),
        "\n".join(future),
        *preamble(script),
        "\n".join([MARKER, *(line for line in lines if line not in future)]).rstrip(),
        FOOTER if reads_result and not re.search(r"(?m)^result = print\(", code) else "",
        "\n".join([RECORD_MARKER, *(f"# {line}" for line in _record_lines(record))]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def from_text(text: str) -> dict[str, Any]:
    """The fields of a `Script`. Raises `InputError`, or `SyntaxError` for the part above the marker."""
    found = re.search(rf"\n(#|//|--){re.escape(MARKER[1:])}\n", text)
    comment = found[1] if found else "#"
    head, marker, rest = text.partition(f"\n{comment}{MARKER[1:]}\n")
    body, record_marker, tail = rest.rpartition(f"\n{comment}{RECORD_MARKER[1:]}\n")
    if not marker or not record_marker:
        raise InputError(f"It lacks the line {RECORD_MARKER if marker else MARKER!r}, so it is no saved program.")
    record = _read_record(re.sub(f"(?m)^{comment}", "", tail))
    if getattr(LANGUAGES.get(record.language), "comment", "") != comment:
        raise InputError(f"Its record names the language {record.language!r}, and it is not written in that.")
    if comment != "#" and (head := re.sub(f"(?m)^{comment}.*", "", head).strip()):
        raise InputError(f"The code above {MARKER[2:]!r} would be left out of a rerun. Move it below.")
    statements = parse(head).body
    future = [ast.unparse(each) for each in statements if getattr(each, "module", None) == "__future__"]
    code = body.strip("\n").removesuffix(f"\n{FOOTER}") if record.reads_result else body
    setup, analysis = _split_setup(code.strip("\n"))
    return {
        "code": "\n".join([*future, *setup, *analysis]),
        "setup": "\n".join(setup),
        "inputs": tuple(record.inputs),
        "output": None if record.json_schema is None else recorded_type(record.type, record.json_schema),
        "seed": record.seed,
        "reads_result": record.reads_result,
        "question": record.question,
        "copied": frozenset(record.copied_numbers),
        "libraries": record.libraries,
        "columns": record.columns,
        "profile": record.profile,
        "origins": {name: each for statement in statements for name, each in _origins_in(statement, record).items()}
        | {name: Origin.from_dict(each) for name, each in record.origins.items()},
        "language": record.language,
    }


def _split_setup(code: str) -> tuple[list[str], list[str]]:
    """In the file, a line that loads a large file ends in `READING_MARK`, and the imports that it needs come first."""
    lines = code.split("\n")
    if not (loading := [line for line in lines if line.endswith(READING_MARK)]):
        return [], lines
    imports = list(takewhile(lambda line: line.startswith("import "), lines))
    return [*imports, *loading], [line for line in lines[len(imports) :] if line not in loading]


def _introduction(script: Script[Any]) -> Iterator[str]:
    # Python obeys "coding: NAME" in a comment on the first two lines, so the question starts on the third.
    yield from ("# Written by a model and saved by codeagent.", "#")
    for line in textwrap.wrap(printable(" ".join(script.question.split())), 100):
        yield f"# Question: {line}"
    yield "#"
    yield "# `codeagent rerun THIS_FILE NEW_DATA` runs it in a sandbox and checks the data and the answer."
    if given := [name for name in script.inputs if name not in script.origins]:
        yield f"# From Python: Program.load(THIS_FILE).run({', '.join(f'{name}=...' for name in given)})."
    elif script.language == PYTHON.name:
        yield "# `python THIS_FILE` runs it on the files below with no sandbox, so read it first."


def preamble(script: Script[Any]) -> list[str]:
    """The imports, and then the lines that seed the random numbers and read the inputs."""
    origins = script.origins
    is_random = bool(origins and re.search("random|sample|shuffle|sklearn|scipy|seaborn", script.code))
    seeding = [line.format(script.seed) for line in _SEEDING] if is_random else []
    if not all(origin.is_plain or origin.as_path for origin in origins.values()):
        # Which of a folder's files make a table depends on the other inputs, so all are read in one call.
        records = [f"    {name!r}: {origin.to_dict()!r}," for name, origin in origins.items()]
        reading = [*seeding[2:], "globals().update(read_origins({", *records, "}))"]
        return ["\n".join([*seeding[:2], "from codeagent.data import read_origins"]), "\n".join(reading)]
    imports = [
        *seeding[:2],
        *["from pathlib import Path"] * any(origin.as_path for origin in origins.values()),
        *["from codeagent.data import read_table"] * any(not origin.as_path for origin in origins.values()),
    ]
    return ["\n".join(imports), "\n".join([*seeding[2:], *(_reading(*each) for each in origins.items())])]


def _reading(name: str, origin: Origin) -> str:
    if origin.as_path:
        return f"{name} = Path({origin.file!r}).expanduser().resolve()"
    options = (f"{option}={value!r}" for option, value in origin.options.to_dict().items())
    return f"{name} = read_table({', '.join([repr(origin.file), *options])})"


def _origins_in(statement: ast.stmt, record: _Record) -> dict[str, Origin]:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="update"), [ast.Call(ast.Name("read_origins"), [ast.Dict() as by])])):
            with suppress(ValueError, TypeError):
                if (records := ast.literal_eval(by)).keys() <= set(record.inputs):
                    return {name: Origin.from_dict(each) for name, each in records.items()}
        case ast.Assign([ast.Name(name)], ast.Call(ast.Name("read_table"), [ast.Constant(str(file))], keywords)):
            with suppress(ValueError, TypeError):
                options = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                if name in record.inputs:
                    return {name: Origin(file, ReadOptions(**options))}
        case ast.Assign([ast.Name(name)], value) if name in record.large_files and names_read(value) == {"Path"}:
            for file in (str(node.value) for node in ast.walk(value) if isinstance(node, ast.Constant)):
                return {name: Origin.from_dict({"file": file, "options": record.large_files[name], "as_path": True})}
        case ast.ImportFrom("__future__" | "pathlib" | "codeagent.data") | ast.Expr(ast.Constant()):
            return {}
        case _ if ast.unparse(statement) in (line.format(record.seed) for line in _SEEDING):
            return {}
    raise InputError(f"Line {statement.lineno} would be left out of a rerun. Move it below {MARKER!r}.")


def _naming_its_answer(code: str, reads_result: bool) -> tuple[str, bool]:
    """Outside a sandbox nothing shows a last expression, so it becomes `result`."""
    tree = parse_quietly(code)
    match tree.body[-1] if tree and tree.body and not reads_result else None:
        case ast.Expr(ast.Call(ast.Name("print") | ast.Attribute(attr="show" | "savefig" | "info"))):
            pass
        case ast.Expr() as last:
            lines = code.encode().splitlines(keepends=True)
            at = sum(map(len, lines[: last.lineno - 1])) + last.col_offset
            return (code.encode()[:at] + b"result = " + code.encode()[at:]).decode(), True
    return code, reads_result


def _record_lines(record: _Record) -> list[str]:
    """JSON with a field on each line. It is ASCII, so no name in it can end a comment."""
    newer = ("language", "origins") if record.format < 3 else ()
    fields = [
        f" {json.dumps(name)}: {json.dumps(value)}" for name, value in asdict(record).items() if name not in newer
    ]
    return ["{", *",\n".join(fields).split("\n"), "}"]


def _read_record(text: str) -> _Record:
    try:
        data = json.loads(text)
        if isinstance(data, dict) and data.get("format") not in (1, 2, FORMAT):
            raise InputError(f"It has format {data.get('format')!r}, and this codeagent reads up to {FORMAT}. Upgrade.")
        return TypeAdapter(_Record).validate_python(data)
    except (ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The record at its end is damaged, or has code after it ({cause}).") from None
