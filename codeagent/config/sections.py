"""What agent files and project files share: how a mapping is validated, and the sections that both have."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from codeagent.config.document import KEY_IN_FILE, Document
from codeagent.core.errors import ConfigurationError, InputError

VERSION = 1
SECRET_NAME = re.compile(r"(^|[-_])((api)?key|token|secret|password|passwd|authorization)$", re.IGNORECASE)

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


class Section(BaseModel):
    """A mapping in a file. A key that it does not know is a mistake."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )
    shorthand: ClassVar[str | None] = None
    """The key whose value may stand for the whole mapping."""

    @classmethod
    def read(cls, document: Document, context: object = None) -> Self:
        """Raises all of the document's mistakes."""
        try:
            section = cls.model_validate(document.data, context=context)
        except ValidationError as error:
            for each in error.errors():
                document.mistake(each["loc"], each["msg"])
            raise document.error() from None
        document.check()
        return section

    def given(self, *names: str) -> dict[str, Any]:
        """The keys that the file gives a value, of `names` or of all."""
        wanted = self.model_fields_set.intersection(names) if names else self.model_fields_set
        return {name: value for name, value in self if name in wanted and value is not None}

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        is_secret = SECRET_NAME.search(key) and closest(key, cls.model_fields) in (None, "api_key_env")
        return KEY_IN_FILE if is_secret else f"Unknown key. {nearest(key, cls.model_fields)}"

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
        """Never with the value, which may be a secret."""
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
    return next(iter(get_close_matches(name[:100].lower(), known, n=1, cutoff=0.65)), None)


def nearest(name: str, known: Collection[str]) -> str:
    if match := closest(name, known):
        return f"Did you mean {match!r}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none."


def resolved(resolve: Callable[[Any, Any], Any], written: Any = str) -> BeforeValidator:
    """A value that names something else. It is looked up during validation, so that all mistakes come at once."""

    def validate(value: Any, info: ValidationInfo) -> Any:
        if written is str and not isinstance(value, str):
            raise _mistake(_PLAIN_WORDS["string_type"])
        try:
            return resolve(value, info.context)
        except (ConfigurationError, InputError) as error:
            raise _mistake(error.message) from None

    return BeforeValidator(validate, json_schema_input_type=written)


def _current(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"This codeagent reads files of version {VERSION}. For a later version, upgrade it.")
    return version


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("Expected the name of an environment variable, such as MY_API_KEY, and not its value.")
    return name


def _url_without_key(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("Expected an address that starts with http:// or https://.")
    if parts.username is not None or any(SECRET_NAME.search(pair.partition("=")[0]) for pair in parts.query.split("&")):
        raise ValueError(KEY_IN_FILE)
    return url


Version = Annotated[int, AfterValidator(_current), Field(json_schema_extra={"const": VERSION})]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Url = Annotated[str, AfterValidator(_url_without_key)]
Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(gt=0, lt=2**32)]
Amount = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, lt=2**32)]


class Sampling(Section):
    """How the model samples. What is left out is not sent."""

    temperature: Amount | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    max_tokens: Size | None = None
    seed: int | None = None
    stop: list[str] | None = None
    reasoning_effort: str | None = None


class RunLimits(Section):
    """Caps on one run."""

    seconds: Amount | None = None
    model_calls: Count | None = None
    tool_calls: Count | None = None
    tokens: Count | None = None
    dollars: Amount | None = None
