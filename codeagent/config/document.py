"""Reading a YAML file into validated sections, with every mistake reported at its line."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.text import nearest_names, printable
from codeagent.typed.problems import Path as Location
from codeagent.typed.problems import located, problems_in

MAX_BYTES = 500_000
MAX_DEPTH = 64
MAX_EXPANDED = 2_000_000  # Characters, with each alias spelled out.
_MOST_MISTAKES_SHOWN = 50
_NULLS = ("", "~", "null", "Null", "NULL")
_SECRET_VALUE = re.compile(
    r"(?<![\w-])(?:sk-|xai-|gsk_|hf_|gh[pousr]_|github_pat_|xox[bp]-|AIza)(?=[\w-]{0,40}[A-Z0-9])[\w-]{24,}"
)
SECRET_NAME = re.compile(r"(^|[-_])((api)?key|token|secret|password|passwd|authorization)$", re.IGNORECASE)
KEY_IN_FILE = "A key must not be written in a file. Put it in an environment variable, and give that variable's name."
_PLAIN_WORDS = {
    "missing": "This key is required.",
    "model_type": "Expected keys with values, such as `key: value`.",
    "dict_type": "Expected keys with values, such as `key: value`.",
    "list_type": "Expected a list, such as `[a, b]`.",
    "string_type": "Expected text. If it is empty or null, or starts with [ or {, put it in quotes.",
    "bool_parsing": "Expected true or false.",
    "int_parsing": "Expected a whole number.",
    "float_parsing": "Expected a number.",
}


class Unquoted(str):
    """A value without quotes. It stays as written until the format says whether it is text, a number or a flag."""


class Document:
    """A file's data. An unreadable file raises at once; other mistakes are gathered for `check` to raise together."""

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.folder = path.resolve().parent
        self._text = read_text(path) if text is None else text
        self._lines: dict[Location, int] = {}
        self._mistakes: list[tuple[int, str]] = []
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._size = 0
        self.data = self._parse()

    def mistake(self, location: Location, message: str) -> None:
        known = next((location[:end] for end in range(len(location), 0, -1) if location[:end] in self._lines), ())
        self._mistakes.append((self._lines.get(known, 1), located(location, message)))

    @contextmanager
    def at(self, *location: str | int) -> Iterator[None]:
        """Record an error raised in the block as a mistake at this location, and continue."""
        try:
            yield
        except (ConfigurationError, InputError) as error:
            self.mistake(location, error.message)

    def check(self) -> None:
        if self._mistakes:
            raise self.error()

    def error(self) -> ConfigurationError:
        lines = [f"{self.path}:{line}: {message}" for line, message in sorted(self._mistakes, key=lambda m: m[0])]
        if len(lines) > _MOST_MISTAKES_SHOWN:
            lines[_MOST_MISTAKES_SHOWN:] = [f"... and {len(lines) - _MOST_MISTAKES_SHOWN:,} more."]
        if len(lines) > 1:
            lines.insert(0, f"{len(self._mistakes):,} mistakes in {self.path}")
        return ConfigurationError(printable(_SECRET_VALUE.sub("[hidden]", "\n".join(lines))))

    def _parse(self) -> Any:
        # A YAML loader would build objects for tags and guess the types of values, so the parser's events are read.
        events = yaml.parse(self._text, yaml.BaseLoader)
        try:
            starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
            data = self._value(next(events), events, ()) if next(starts, None) else None
            if second := next(starts, None):
                self._stop(second.start_mark.line + 1, "A second YAML document starts here, and a file holds one.")
        except yaml.MarkedYAMLError as error:
            advice = "Indent with spaces, and put quotes around text that has a colon or starts with a symbol."
            self._stop(error.problem_mark.line + 1, f"This is not valid YAML: {error.problem}. {advice}")
        except yaml.reader.ReaderError as error:
            self._stop(self._text.count("\n", 0, error.position) + 1, "YAML does not allow a control character.")
        return data

    def _value(self, event: Any, events: Iterator[Any], location: Location) -> Any:
        line, size_before = event.start_mark.line + 1, self._size
        self._lines.setdefault(location, line)
        is_alias = isinstance(event, yaml.AliasEvent)
        aliased = self._alias(event.anchor, line) if is_alias else None
        if len(location) + _height(aliased) > MAX_DEPTH:
            self._stop(line, f"The file is nested more than {MAX_DEPTH} levels deep.")
        if is_alias:
            return aliased
        if event.tag is not None:
            self.mistake(location, "YAML tags are not read. If this is text that starts with !, put it in quotes.")
        self._size += 10  # Each value has a cost, or aliases could multiply empty ones without limit.
        if isinstance(event, yaml.ScalarEvent):
            value: Any = self._scalar(event, location)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, events, (*location, index)) for index, item in enumerate(_children(events))]
        else:
            value = self._mapping(events, location)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size_before
        return value

    def _alias(self, name: str, line: int) -> Any:
        if name not in self._anchors:
            self._stop(line, f"No finished value above has the anchor &{name}. If this is text, put it in quotes.")
        value, size = self._anchors[name]
        self._size += size
        if self._size > MAX_EXPANDED:
            self._stop(line, f"With its aliases spelled out, the file has more than {MAX_EXPANDED:,} characters.")
        return value

    def _scalar(self, event: Any, location: Location) -> str | None:
        text: str = event.value
        self._size += len(text)
        if _SECRET_VALUE.search(text):
            self.mistake(location, KEY_IN_FILE)
        if event.style is not None:
            return text
        if re.compile(r" +#[^\s#]").match(self._text, event.end_mark.index):
            self.mistake(location, "YAML drops the # and what follows. Quote the text, or start a comment with '# '.")
        return None if text in _NULLS else Unquoted(text)

    def _mapping(self, events: Iterator[Any], location: Location) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key in _children(events):
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarEvent):
                self._stop(line, "A key must be plain text. If this is text that starts with {{, put it in quotes.")
            place = (*location, key.value)
            self._size += len(key.value)
            first, self._lines[place] = self._lines.get(place), line
            if key.value in mapping:
                self.mistake(place, f"This key is also on line {first}. Keep one of them.")
            value = self._value(next(events), events, place)
            if key.value == "<<" and key.style is None:
                self.mistake(place, "Merge keys are not read. Write the keys out, or use an alias for the whole value.")
            else:
                mapping[key.value] = value
        return mapping

    def _stop(self, line: int, message: str) -> NoReturn:
        self._mistakes.append((line, message))
        raise self.error() from None


def _height(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_height, value.values() if isinstance(value, dict) else value), default=0)


def _children(events: Iterator[Any]) -> Iterator[Any]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigurationError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigurationError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


class Section(BaseModel):
    """A mapping in a file. A key that it does not know is a mistake."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )
    shorthand: ClassVar[str | None] = None
    """The key whose value may stand for the whole mapping."""

    @classmethod
    def read(cls, document: Document, context: object = None) -> Self:
        """The validated document. Raises one error that lists all its mistakes."""
        try:
            section = cls.model_validate(document.data, context=context)
        except ValidationError as error:
            for problem in problems_in(error):
                document.mistake(problem.path, problem.message)
            raise document.error() from None
        document.check()
        return section

    def given(self, *names: str) -> dict[str, Any]:
        """The keys that the file sets, with their values. `names` limits which."""
        wanted = self.model_fields_set.intersection(names) if names else self.model_fields_set
        return {name: value for name, value in self if name in wanted and value is not None}

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        is_secret = SECRET_NAME.search(key) and closest(key, cls.model_fields) in (None, "api_key_env")
        return KEY_IN_FILE if is_secret else f"Unknown key. {hint(key, cls.model_fields)}"

    @model_validator(mode="wrap")
    @classmethod
    def _in_plain_words(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        is_short = cls.shorthand is not None and isinstance(data, str)
        try:
            return handler({cls.shorthand: data} if is_short else data)
        except ValidationError as error:
            found = error.errors()
        unknown = (str(each["loc"][0]) for each in found if each["type"] == "extra_forbidden")
        misspelt = {(closest(key, cls.model_fields),) for key in unknown}
        details = [
            InitErrorDetails(type=_mistake(cls._explain(each)), loc=() if is_short else each["loc"], input=None)
            for each in found
            if not (each["type"] == "missing" and each["loc"] in misspelt)
        ]
        raise ValidationError.from_exception_data(cls.__name__, details)

    @classmethod
    def _explain(cls, error: ErrorDetails) -> str:
        """The message never quotes the value, which may be a secret."""
        if error["type"] == "extra_forbidden":
            return cls.explain_unknown(str(error["loc"][0]))
        if error["type"] == "mistake":
            return error["msg"]
        message = error["msg"].removeprefix("Value error, ").replace("Input should be", "Expected").rstrip(".")
        message = re.sub(r"^Expected (less|greater)", r"Expected a number \1", message)
        return _PLAIN_WORDS.get(error["type"], message if message.endswith("?") else f"{message}.")


def _mistake(message: str) -> PydanticCustomError:
    return PydanticCustomError("mistake", "{message}", {"message": message})


def closest(name: str, known: Collection[str]) -> str | None:
    return next(iter(nearest_names(name, known, cutoff=0.65)), None)


def hint(name: str, known: Collection[str]) -> str:
    """A sentence for an unknown name: the closest known one, or else all of them."""
    if match := closest(name, known):
        return f"Did you mean {match!r}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none."


def resolved(resolve: Callable[[Any, Any], Any], written: Any = str) -> BeforeValidator:
    """For a value that names something else. Looking it up during validation reports its mistake with the others."""

    def validate(value: Any, info: ValidationInfo) -> Any:
        if written is str and not isinstance(value, str):
            raise _mistake(_PLAIN_WORDS["string_type"])
        try:
            return resolve(value, info.context)
        except (ConfigurationError, InputError) as error:
            raise _mistake(error.message) from None

    return BeforeValidator(validate, json_schema_input_type=written)
