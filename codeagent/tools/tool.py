"""A callable with what the library needs to offer it, check its arguments and run it."""

from __future__ import annotations

import inspect
import json
import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps, TimedOut, call_function
from codeagent.core.effects import CallTool, Flow
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.core.execution import CallOutcome
from codeagent.core.jsonable import jsonable
from codeagent.core.model import ToolSpec
from codeagent.core.run import Run, RunContext
from codeagent.tools.signature import Parameters

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("codeagent")


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    timeout: float | None
    requires_approval: bool | Callable[[dict[str, Any]], bool]
    side_effects: bool


class Tool(Generic[P, T]):
    """Calling it calls the function as it is.

    `timeout` is in seconds. `requires_approval` is a flag, or a predicate on the validated arguments by name.
    A tool counts as having `side_effects` unless told otherwise, so a resumed run never calls it a second time.
    """

    def __init__(self, function: Callable[P, T], **options: Unpack[ToolOptions]) -> None:
        if not callable(function):
            raise ConfigurationError(f"{function!r} cannot be a tool, because it is not callable.")
        if unknown := options.keys() - ToolOptions.__annotations__.keys():
            raise TypeError(f"A tool has no option {min(unknown)!r}; it has {', '.join(ToolOptions.__annotations__)}.")
        plain = function.func if isinstance(function, partial) else function
        self.function = function
        self.options = options
        self.name: str = options.get("name") or getattr(plain, "__name__", type(plain).__name__)
        self.description = options.get("description") or inspect.getdoc(plain) or ""
        self.timeout = options.get("timeout")
        self.requires_approval = options.get("requires_approval", False)
        self.side_effects = options.get("side_effects", True)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., T]:
        """So that `@tool` also decorates methods."""
        return self if instance is None else Tool(self.function.__get__(instance, owner), **self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        # `@tool` takes over the function's name in its module, where pickle would look for the function.
        module, name = getattr(self.function, "__module__", ""), getattr(self.function, "__qualname__", "")
        if module != "__main__" and isinstance(getattr(sys.modules.get(module), name, None), Tool):
            return _from_module, (module, name, self.options)
        return partial(type(self), **self.options), (self.function,)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.function, self.name)

    @property
    def signature(self) -> inspect.Signature:
        """As its callers see it."""
        return self.parameters.visible

    @cached_property
    def spec(self) -> ToolSpec:
        import docstring_parser

        docstring = docstring_parser.parse(self.description)
        descriptions = {each.arg_name: each.description for each in docstring.params if each.description}
        summary = (docstring.description or "").strip()
        if docstring.returns and docstring.returns.description:
            summary += f"\nReturns: {docstring.returns.description}"
        return ToolSpec(self.name, summary, self.parameters.json_schema(descriptions))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The validated arguments by name. Raises `ToolError`."""
        return self.parameters.validate(args, kwargs)

    def flow(self, call: CallTool, run: Run) -> Flow[CallOutcome]:
        return (yield from call)

    def invoke(self, call: CallTool, context: RunContext[Any], seconds: float | None = None) -> Steps[CallOutcome]:
        seconds = min((limit for limit in (seconds, self.timeout) if limit is not None), default=None)
        try:
            value = yield from self._execute(self.bind(call.args, call.kwargs), context, seconds)
            return CallOutcome(result_text(value, self.name) if call.as_text else value)
        except TimedOut:
            context.cancel.set()
            return CallOutcome(
                error_type="TimeoutError",
                error_message=f"{self.name} did not end in {seconds:.3g} s. Whether it took effect is unknown.",
            )
        except Exception as error:
            return failure(error, self.name)

    def _execute(self, arguments: dict[str, Any], context: RunContext[Any], seconds: float | None) -> Steps[Any]:
        return call_function(self.parameters.bind(arguments, context), seconds)

    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], context: RunContext[Any] | None = None
    ) -> CallOutcome:
        """Call it with untrusted arguments, outside any run."""
        return sync_driver.finish(self._unattended(args, kwargs, context))

    async def call_async(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], context: RunContext[Any] | None = None
    ) -> CallOutcome:
        return await async_driver.finish(self._unattended(args, kwargs, context))

    def _unattended(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], context: RunContext[Any] | None
    ) -> Steps[CallOutcome]:
        call = CallTool(self.name, tuple(args), dict(kwargs))
        try:
            if self.arguments_to_approve(call) is not None:
                return denial(self.name)
        except ToolError as error:
            return failure(error, self.name)
        return (yield from self.invoke(call, context or RunContext(None)))

    def arguments_to_approve(self, call: CallTool) -> dict[str, Any] | None:
        """The validated arguments, if this call needs approval."""
        if self.requires_approval is False:
            return None
        arguments = self.bind(call.args, call.kwargs)
        return arguments if self.requires_approval is True or self.requires_approval(arguments) else None


class Toolset(ABC):
    """Tools that are known only once a server has been asked."""

    @abstractmethod
    def list_tools(self) -> Steps[tuple[ToolSpec, ...]]: ...

    @abstractmethod
    def tool(self, spec: ToolSpec) -> Tool[..., Any]:
        """Does no I/O, so that a replay needs no server."""


@overload
def tool(function: Callable[P, T], /, **options: Unpack[ToolOptions]) -> Tool[P, T]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, T]], Tool[P, T]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Give a function the settings of a `Tool`. A plain function needs no decorator."""
    return partial(Tool, **options) if function is None else Tool(function, **options)


def as_tool(function: Callable[..., Any], name: str | None = None) -> Tool[..., Any]:
    if not isinstance(function, Tool):
        return Tool(function, name=name)
    if name in (None, function.name):
        return function
    renamed = object.__new__(type(function))
    renamed.__dict__.update(vars(function), name=name, options={**function.options, "name": name})
    for cached in ("parameters", "spec"):
        renamed.__dict__.pop(cached, None)
    return renamed


def result_text(value: Any, name: str) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(jsonable(value), ensure_ascii=False)
    except ValueError:
        raise ToolError(f"{name} ran, but returned a {type(value).__name__}, which has no JSON form.") from None


def failure(error: Exception, name: str) -> CallOutcome:
    """An exception's text may hold secrets, so it goes to the log and only a `ToolError`'s is passed on."""
    if isinstance(error, ToolError):
        return CallOutcome(error_type="ToolError", error_message=error.message)
    log.warning("The tool %s raised %s", name, type(error).__name__, exc_info=error)
    return CallOutcome(error_type=type(error).__name__, error_message=f"{name} failed on the host.")


def denial(name: str) -> CallOutcome:
    return CallOutcome(error_type="PermissionError", error_message=f"This call of {name} was not approved.")


def _from_module(module: str, name: str, options: ToolOptions) -> Tool[..., Any]:
    __import__(module)
    return Tool(getattr(sys.modules[module], name).function, **options)
