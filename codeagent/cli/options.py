"""The options that several commands share, and the objects that they turn into."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

from codeagent.config.runtimes import LanguageName, RuntimeKind, runtime_named
from codeagent.core.errors import ConfigurationError

if TYPE_CHECKING:
    from io import BufferedReader

    from codeagent.core.model import Model
    from codeagent.data import ReadOptions
    from codeagent.sandbox import Runtime

DEFAULT_FOLDER = Path("codeagent-output")

BaseUrl = Annotated[
    str | None,
    Option("--base-url", metavar="URL", help="The address of the model's server, if it is not the usual one."),
]
TypeName = Annotated[
    str | None,
    Option("--type", metavar="TYPE", help="The answer's type, such as float, int, str, date, table or list[str]."),
]
Schema = Annotated[
    str | None,
    Option("--schema", metavar="FILE|MODULE:TYPE", help="The answer's type, as a JSON Schema file or a Python type."),
]
Files = Annotated[
    list[str] | None,
    Argument(metavar="FILES", help="The data: files, folders, patterns such as *.csv, database URLs, or - for stdin."),
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The encoding of text that is not UTF-8, such as cp1252.")]
AsJson = Annotated[bool, Option("--json", help="Print only the answer on stdout, as JSON. The rest goes to stderr.")]
Out = Annotated[
    Path | None, Option(metavar="FILE", help="Write the answer to a new .csv, .xlsx, .parquet or .json file.")
]
Folder = Annotated[Path, Option(metavar="DIR", help="Where to save the charts and files that the code makes.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a report to a new HTML file.")]
Variables = Annotated[
    list[str] | None,
    Option("--var", metavar="NAME=VALUE", help="Fill in a variable of the prompt. Repeat it for each."),
]
Project = Annotated[
    Path | None, Option(metavar="FILE", help="The file of shared settings. Default: the nearest codeagent.yaml.")
]
Private = Annotated[bool, Option("--private", help="Show the model only column names and types, and no values.")]


class OptionGroup:
    """The base of a dataclass whose fields are options. A command takes them all by one parameter of that type."""


@dataclass
class ModelOptions(OptionGroup):
    model_name: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            metavar="PROVIDER:NAME",
            help="The model, such as local, ollama:NAME or openai:NAME. Default: $CODEAGENT_MODEL.",
        ),
    ] = None
    base_url: BaseUrl = None

    def chosen(self) -> Model:
        from codeagent.models import get_model

        return get_model(self.model_name, base_url=self.base_url)


@dataclass
class SandboxOptions(OptionGroup):
    runtime: Annotated[
        RuntimeKind | None, Option(help="The kind of sandbox. Default: landlock where it works, else docker.")
    ] = None
    language: Annotated[LanguageName | None, Option(help="The language of the code. Default: python.")] = None
    seconds: Annotated[
        float | None,
        Option(
            "--timeout",
            metavar="SECONDS",
            help="How long each piece of code may run. Default: 60, or more for large data.",
        ),
    ] = None
    memory_mb: Annotated[
        int | None,
        Option(
            "--memory", metavar="MB", help="How much memory the code may use. Default: 2048, or more for large data."
        ),
    ] = None

    def chosen(self, **more_limits: int | None) -> Runtime:
        from codeagent.sandbox import SandboxLimits

        given: dict[str, Any] = {"seconds": self.seconds, "memory_mb": self.memory_mb, **more_limits}
        limits = SandboxLimits(**{name: value for name, value in given.items() if value is not None})
        return runtime_named(self.runtime, limits, self.language)

    def started_for(self, files: Sequence[str]) -> Runtime | None:
        """Start the chosen runtime in the background and give it (None for the default). Call before heavy imports."""
        from codeagent.analysis.source import start_for

        runtime = None if self == SandboxOptions() else self.chosen()
        start_for(files, runtime)
        return runtime


@dataclass
class ReaderOptions(OptionGroup):
    encoding: Encoding = None
    separator: Annotated[
        str | None, Option(metavar="CHAR", help="The character between the columns of a text file, or the word tab.")
    ] = None
    decimal: Annotated[str | None, Option(metavar=".|,", help="The decimal mark in the file's numbers.")] = None
    date_order: Annotated[str | None, Option(metavar="dmy|mdy|ymd", help="How to read a date such as 03/04/2025.")] = (
        None
    )
    header_row: Annotated[
        int | None,
        Option(metavar="N", help="The row that holds the column names, counted from 1. Give 0 if there is none."),
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="Read only this sheet or table of the file.")] = None

    def chosen(self) -> ReadOptions:
        from codeagent.data import ReadOptions

        return ReadOptions(**asdict(self))


@dataclass
class AnalystOptions(OptionGroup):
    definitions: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A text file that says what your terms mean. A codeagent.md beside the data is read too.",
        ),
    ] = None
    samples: Annotated[
        int, Option(metavar="N", min=1, help="Answer N times, and accept only what most answers agree on.")
    ] = 1
    checks: Annotated[
        bool | None,
        Option(help="Watch the code for common mistakes, such as a join that repeats rows. Default: on for Python."),
    ] = None
    row_model: Annotated[
        str | None,
        Option(
            metavar="PROVIDER:NAME",
            help="A model that reads a column value by value, for questions such as which reviews are complaints.",
        ),
    ] = None
    max_calls: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How often one question may call a model. Default: 50 for each sample, or 1000 with a row model.",
        ),
    ] = None
    show_figures: Annotated[
        bool | None, Option(help="Show the model the charts that it draws. Default: on, if it is known to read images.")
    ] = None
    private: Private = False

    def settings(self, model: ModelOptions | None = None) -> dict[str, Any]:
        """The keywords for `Analyst` that were given. A row model of the model's provider shares its server."""
        from codeagent.core.limits import Limits

        usual = asdict(AnalystOptions())
        given = {name: value for name, value in asdict(self).items() if value != usual[name]}
        if calls := given.pop("max_calls", None):
            given["limits"] = Limits(model_calls=calls)
        if self.row_model:
            main, base_url = (model.chosen(), model.base_url) if model else (None, None)
            given["row_model"] = model_beside(self.row_model, main, base_url)
        return given


@dataclass
class OutputOptions(OptionGroup):
    as_json: AsJson = False
    out: Out = None
    save: Annotated[
        Path | None,
        Option(metavar="SCRIPT", help="Save the analysis as a new script, which codeagent rerun runs on new data."),
    ] = None
    report: Report = None
    folder: Folder = DEFAULT_FOLDER

    def check(self) -> None:
        """Refuse a name that is taken, before the model is called."""
        from codeagent.data import check_destination, check_free

        if self.out:
            check_destination(self.out)
        for path in filter(None, [self.save, self.report]):
            check_free(path)


@dataclass
class AgentFileOptions(OptionGroup):
    variables: Variables = None
    model_name: Annotated[
        str | None,
        Option(
            "--model", "-m", metavar="PROVIDER:NAME", help="Use this model in place of the one that the file names."
        ),
    ] = None
    base_url: BaseUrl = None
    project: Project = None

    def by_name(self) -> dict[str, str]:
        values: dict[str, str] = {}
        for name, equals, value in (each.partition("=") for each in self.variables or ()):
            if not equals or name in values:
                raise ConfigurationError(f"--var {name} must be given once, as {name}=VALUE.")
            values[name] = value
        return values


@dataclass
class ScoringOptions(OptionGroup):
    metric: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="A function of the answer and the expected one that gives 0 to 1."),
    ] = None
    judge: Annotated[
        str | None, Option(metavar="PROVIDER:NAME", help="A model that says whether each answer is right.")
    ] = None
    proxy_method: Annotated[str | None, Option(metavar="NAME", help="Which method of a proxy agent to score.")] = None
    results: Annotated[
        Path | None,
        Option(
            metavar="FILE", help=f"Where to keep scores for resuming. Default: {DEFAULT_FOLDER}/CASES.results.jsonl."
        ),
    ] = None
    concurrency: Annotated[int, Option(metavar="N", min=1, help="How many cases run at once.")] = 4

    def results_for(self, cases: Path) -> Path:
        return self.results or DEFAULT_FOLDER / f"{cases.stem}.results.jsonl"

    def chosen_metric(self, model: Model, base_url: str | None) -> Any:
        from codeagent.config.imports import load_object
        from codeagent.learning import Judge

        if self.metric and self.judge:
            raise ConfigurationError("--metric and --judge both say how to score. Leave one out.")
        if self.judge:
            return Judge(model_beside(self.judge, model, base_url))
        return load_object(self.metric) if self.metric else None


def model_beside(name: str, main: Model | None, base_url: str | None) -> Model:
    """A further model, ready for use. One of the main model's provider shares its server."""
    model = ModelOptions(name, base_url if main and main.provider == name.partition(":")[0] else None).chosen()
    load_if_local(model)
    return model


def load_if_local(*models: Model | None) -> None:
    """Fetch and load the weights of local models now, so that this does not count against a run's time."""
    for model in (each for each in models if each and each.provider == "local"):
        from codeagent.models.local import LocalModel

        if isinstance(model, LocalModel):
            model.load()


def chosen_type(type_name: str | None, schema: str | None) -> Any:
    """What `--type` or `--schema` names, as an `output_type`; None with neither."""
    if type_name is not None and schema is not None:
        raise ConfigurationError("--type and --schema both give the answer's type. Leave one out.")
    if type_name is not None:
        from codeagent.typed.type_names import type_named

        return type_named(type_name)
    if schema is None:
        return None
    from codeagent.config.schemas import load_schema

    return load_schema(schema)


def given_or_piped(files: list[str] | None) -> list[str]:
    """The named files; with none, "-" if data is piped or redirected to standard input."""
    with suppress(OSError, AttributeError):  # Standard input may be closed.
        mode = 0 if files else os.fstat(sys.stdin.fileno()).st_mode
        if (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)) and cast("BufferedReader", sys.stdin.buffer).peek(1):
            return ["-"]
    return files or []


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """Typer knows only flat signatures, so replace each `OptionGroup` parameter of `command` by its fields."""
    flat: list[Parameter] = []
    groups: dict[str, Callable[..., OptionGroup]] = {}
    for parameter in _parameters(command):
        if parameter.annotation in OptionGroup.__subclasses__():
            groups[parameter.name] = parameter.annotation
            flat += _parameters(parameter.annotation)
        else:
            flat.append(parameter)

    @wraps(command)
    def flat_command(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in _parameters(group)})
        command(**given)

    flat_command.__dict__["__signature__"] = Signature(flat)
    flat_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return flat_command


@cache
def _parameters(owner: Callable[..., object]) -> list[Parameter]:
    declared = signature(owner, eval_str=True).parameters.values()
    return [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in declared]
