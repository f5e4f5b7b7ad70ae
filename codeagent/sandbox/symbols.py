"""The four kinds of symbol, and what a sandbox is sent for them."""

from __future__ import annotations

import inspect
import keyword
import sys
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

from codeagent.core.errors import ConfigurationError
from codeagent.core.execution import HostCall
from codeagent.core.hidden import is_secret
from codeagent.core.records import is_model_class
from codeagent.sandbox.libraries import preloads_for
from codeagent.sandbox.values import NotData, dumps_for_guest
from codeagent_guest.wire.encode import is_data

if TYPE_CHECKING:
    from codeagent.tools import Tool

SymbolKind = Literal["data", "path", "function", "object"]

# These packages' objects look like data, and offering their methods would let the code write files on the host.
_DATA_PACKAGES = ("numpy", "pandas", "polars", "pyarrow", "scipy", "matplotlib", "xarray", "dask")
_DATA_PROTOCOLS = ("__array__", "__dataframe__", "__arrow_c_stream__")


@dataclass(frozen=True, slots=True)
class Exposed:
    target: object
    methods: tuple[str, ...]


def expose(target: object, *methods: str) -> Exposed:
    """A symbol that offers the named methods of `target`, or all its public ones. They run on the host.

    A name such as "orders.list" is a method of an attribute. Nothing nested is offered unless it is named.
    """
    _refuse_secret(target)
    for name in methods:
        _check_method(target, name)
        if any(str(other).startswith(f"{name}.") for other in methods):
            raise ConfigurationError(f"{name!r} cannot be offered both as a method and as the holder of other methods.")
    return Exposed(target, methods or _reading_methods(target) or _public_methods(target))


def method_owners(name: str, value: object) -> dict[str, object]:
    """The objects whose methods a symbol offers, by their names in the code: `client` and `client.orders`."""
    if symbol_kind(value) != "object":
        return {}
    exposed = _exposed(name, value)
    paths = (method.rpartition(".")[0] for method in exposed.methods if "." in method)
    return {name: exposed.target} | {f"{name}.{path}": attrgetter(path)(exposed.target) for path in paths}


def symbol_kind(value: object) -> SymbolKind:
    if isinstance(value, Exposed):
        return "object"
    if isinstance(value, Path):
        return "path"
    if is_data(value):
        return "data"
    return "function" if _is_function(value) or (callable(value) and not _public_methods(value)) else "object"


def host_functions(symbols: Mapping[str, Any] | None) -> dict[str, Tool[..., Any]]:
    """All that code may call on the host, by the name in its `HostCall`: `lookup`, or `db.get`."""
    functions = {}
    for name, value in (symbols or {}).items():
        _check(name, value)
        match symbol_kind(value):
            case "function":
                functions[name] = _tool(value, name)
            case "object":
                exposed = _exposed(name, value)
                for method in exposed.methods:
                    tool = _tool(attrgetter(method)(exposed.target), f"{name}.{method}")
                    only_reads = method in _reading_methods(exposed.target)
                    functions[tool.name] = tool.with_options(side_effects=False) if only_reads else tool
    return functions


def by_position(call: HostCall, function: Tool[..., Any]) -> HostCall:
    """For a language without keywords: arguments past the positional ones go to the keyword-only parameters."""
    parameters = function.signature.parameters.values()
    names = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    count = sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters)
    if len(call.args) > count + len(names) or any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return call
    return replace(call, args=call.args[:count], kwargs=dict(zip(names, call.args[count:], strict=False)))


def result_name(function: Tool[..., Any]) -> str:
    """Such as "int", for both `int` and `int | None`."""
    annotation = function.signature.return_annotation
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = [kind for kind in get_args(annotation) if kind is not NoneType] if is_union else [annotation]
    return getattr(kinds[0], "__name__", "") if len(kinds) == 1 else ""


@dataclass(frozen=True, slots=True)
class Symbols:
    """A snapshot of checked symbols. `data` is encoded, and `paths` maps what the sandbox may read to its source."""

    data: bytes
    paths: dict[str, Path]
    functions: dict[str, Tool[..., Any]]

    @classmethod
    def of(cls, symbols: Mapping[str, Any] | None, path_inside: Callable[[Path], PurePath]) -> Symbols:
        if not isinstance(symbols, Mapping | None):
            raise ConfigurationError(f"symbols must map names to values, as in {{'df': df}}, not be a {type(symbols)}.")
        functions = host_functions(symbols)
        paths: dict[str, Path] = {}

        def share(path: Path) -> PurePath:
            paths[str(inside := path_inside(path))] = path
            return inside

        copied = {
            name: _with_shared_paths(name, value, share)
            for name, value in (symbols or {}).items()
            if symbol_kind(value) in ("data", "path")
        }
        return cls(_encoded(copied), paths, functions)

    def preloads_for(self, code: str) -> tuple[str, ...]:
        results = (getattr(tool.function, "__annotations__", {}).get("return") for tool in self.functions.values())
        return preloads_for(code, self.data, " ".join(map(str, results)))


def _check(name: object, value: object) -> None:
    # Python normalises the names in source code, so another spelling could never be reached.
    if not (isinstance(name, str) and name.isidentifier() and unicodedata.is_normalized("NFKC", name)):
        raise ConfigurationError(f"The symbol name {name!r} is not a Python identifier, so code could not use it.")
    if keyword.iskeyword(name) or (name.startswith("__") and name.endswith("__")):
        raise ConfigurationError(f"The symbol name {name!r} is reserved by Python. Choose another.")
    if inspect.ismodule(value):
        raise ConfigurationError(
            f"The symbol {name!r} is a module. Let the code import it, or pass the functions it needs from the host."
        )
    if inspect.isclass(value):
        raise ConfigurationError(f"The symbol {name!r} is a class. Pass an instance, or a function that makes one.")


def _check_method(target: object, name: str) -> None:
    *path, method = str(name).split(".")
    for attribute in path:
        if (inner := getattr(target, attribute, None)) is None:
            raise ConfigurationError(
                f"{type(target).__name__} has no attribute {attribute!r}, so {name!r} is not there."
            )
        _refuse_secret(target := inner)
    member = getattr(target, method, None)
    if isinstance(name, str) and callable(member):
        return
    if nested := _public_methods(member):
        raise ConfigurationError(f"{name!r} is not a method. Name each of its methods, as in '{name}.{nested[0]}'.")
    offered = ", ".join(_public_methods(target)) or "none"
    raise ConfigurationError(f"{type(target).__name__} has no method {method!r}. Its public ones: {offered}.")


def _refuse_secret(value: object) -> None:
    if is_secret(value):
        raise ConfigurationError(
            f"A {type(value).__name__} is a secret, and never enters a sandbox. Pass a function that uses it."
        )


def _exposed(name: str, value: object) -> Exposed:
    kind = type(value)
    if kind.__module__.partition(".")[0] in _DATA_PACKAGES or any(hasattr(kind, each) for each in _DATA_PROTOCOLS):
        raise ConfigurationError(
            f"The symbol {name!r} is a {kind.__module__}.{kind.__name__}, which cannot be copied into a sandbox. "
            "Convert it to a DataFrame or an array, or name the methods to run on the host: expose(value, 'method')."
        )
    exposed = value if isinstance(value, Exposed) else expose(value)
    if not exposed.methods or inspect.isgenerator(value):
        raise ConfigurationError(
            f"The symbol {name!r} is a {type(exposed.target).__name__}, which is not data and has no methods to offer. "
            "Pass its contents as a list, a dict or a dataclass. An iterator can be the result of a function."
        )
    return exposed


def _reading_methods(target: object) -> tuple[str, ...]:
    """A class such as `Database` names the only methods that it offers, none of which has a side effect."""
    return getattr(type(target), "__reading_methods__", ())


def _public_methods(target: object) -> tuple[str, ...]:
    # A static look-up, so that no property runs.
    members = {name: inspect.getattr_static(target, name, None) for name in dir(target) if not name.startswith("_")}
    # What a model inherits from pydantic, such as `model_dump`, would give away its hidden fields.
    inherited = dir(sys.modules["pydantic"].BaseModel) if is_model_class(type(target)) else ()
    return tuple(name for name, member in members.items() if _is_function(member) and name not in inherited)


def _is_function(value: object) -> bool:
    from codeagent.tools import Tool  # It brings in pydantic, which a sandbox with only data does without.

    return isinstance(value, Tool | partial | classmethod) or (inspect.isroutine(value) and callable(value))


def _tool(function: Any, name: str) -> Tool[..., Any]:
    from codeagent.tools import as_tool

    return as_tool(function, name)


def _with_shared_paths(name: str, value: Any, share: Callable[[Path], PurePath]) -> Any:
    """Share a path, or a list or dict of nothing but paths. A path inside other data is not made readable."""
    if isinstance(value, Path):
        if not (value.is_file() or value.is_dir()):
            raise ConfigurationError(f"The symbol {name!r} names {value.absolute()}, which is not a file or a folder.")
        return share(value.absolute())
    if type(value) in (list, tuple) and all(isinstance(item, Path) for item in value):
        return type(value)(_with_shared_paths(name, item, share) for item in value)
    if type(value) is dict and all(isinstance(item, Path) for item in value.values()):
        return {key: _with_shared_paths(name, item, share) for key, item in value.items()}
    return value


def _encoded(values: dict[str, Any]) -> bytes:
    try:
        return dumps_for_guest(values)
    except NotData as error:
        if len(values) > 1:  # Encode each alone, so that the error names the right symbol.
            for name, value in values.items():
                _encoded({name: value})
        raise ConfigurationError(
            f"The symbol {next(iter(values))!r} cannot be copied into the sandbox: {error}. "
            "Pass a function or an object as a symbol of its own, or wrap the whole in expose()."
        ) from None
