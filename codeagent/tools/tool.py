"""A callable with what the library needs to offer it, check its arguments and run it."""

from __future__ import annotations

import copy
import inspect
import json
import logging
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from codeagent.core.actions import Io, Steps, TimedOut, call_function
from codeagent.core.attachments import IMAGE_BYTES, IMAGE_SIDE, MOST_IMAGES
from codeagent.core.effects import CallTool, Flow
from codeagent.core.errors import ConfigurationError, InputError, ToolError
from codeagent.core.execution import CallOutcome, SandboxSource
from codeagent.core.hidden import without_hidden_keys
from codeagent.core.jsonable import jsonable_for_a_model, library_of
from codeagent.core.messages import Image
from codeagent.core.model import ToolSpec
from codeagent.core.run import Run, RunContext
from codeagent.core.settings import checked_timeout
from codeagent.tools.signature import FunctionParameters, Parameters, result_type, split_docstring, without_partial
from codeagent.typed.context import with_context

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
    """A function with the settings of a tool. Calling it directly calls the function, with no checks.

    `timeout` is in seconds. `requires_approval` is a flag, or a predicate on the validated arguments by name.
    A tool counts as having `side_effects` unless told otherwise, so a resumed run never calls it a second time.
    """

    function: Callable[P, T]
    options: ToolOptions

    def __init__(self, function: Callable[P, T], **options: Unpack[ToolOptions]) -> None:
        if not callable(function):
            advice = " For an agent, give agent.as_tool()." if hasattr(function, "as_tool") else ""
            raise ConfigurationError(f"{function!r} cannot be a tool, because it is not callable.{advice}")
        if isinstance(function, Tool):
            options = function.options | options
            function = function.function
        self.function = function
        self._configure(options)

    def _configure(self, options: ToolOptions) -> None:
        if unknown := options.keys() - ToolOptions.__annotations__.keys():
            raise TypeError(f"A tool has no option {min(unknown)!r}; it has {', '.join(ToolOptions.__annotations__)}.")
        plain = without_partial(self.function)
        self.options = options
        self.name: str = options.get("name") or getattr(plain, "__name__", type(plain).__name__)
        self.description = options.get("description") or inspect.getdoc(plain) or ""
        self.timeout = checked_timeout(options.get("timeout"))
        self.requires_approval = options.get("requires_approval", False)
        self.side_effects = options.get("side_effects", True)

    def with_options(self, **options: Unpack[ToolOptions]) -> Self:
        other = copy.copy(self)
        other._configure(self.options | options)
        return other

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., T]:
        """Binds the instance, so that `@tool` also works on methods."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        return Tool(partial(self.function, instance), **self.options)

    def __getstate__(self) -> dict[str, Any]:
        make_picklable(without_partial(self.function))
        return {name: value for name, value in vars(self).items() if name not in ("parameters", "spec", "_result_type")}

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @cached_property
    def parameters(self) -> Parameters:
        return FunctionParameters(self.function, self.name)

    @cached_property
    def _result_type(self) -> Any:
        return result_type(self.function)

    @property
    def signature(self) -> inspect.Signature:
        """The signature without the parameters that a caller cannot set."""
        return self.parameters.visible

    @cached_property
    def spec(self) -> ToolSpec:
        summary, descriptions = split_docstring(inspect.getdoc(without_partial(self.function)) or "")
        return ToolSpec(
            self.name, self.options.get("description") or summary, self.parameters.json_schema(descriptions)
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The validated arguments by name. Raises `ToolError`."""
        return self.parameters.validate(args, kwargs)

    def flow(self, call: CallTool, run: Run) -> Flow[CallOutcome]:
        return (yield from call)

    def invoke(self, call: CallTool, context: RunContext[Any], seconds: float | None = None) -> Steps[CallOutcome]:
        seconds = min((limit for limit in (seconds, self.timeout) if limit is not None), default=None)
        try:
            value = yield from call_function(self._prepared(call, context), seconds)
            value = without_hidden_keys(value, self._result_type)
            if not call.as_text:
                return CallOutcome(value)
            images: list[Any] = []
            text = result_text(value, self.name, images)
            return CallOutcome(text, images=(yield from Io(partial(_encoded, images, self.name))) if images else ())
        except TimedOut:
            context.cancel.set()
            return CallOutcome(
                error_type="TimeoutError",
                error_message=f"{self.name} did not end in {seconds:.3g} s. Whether it took effect is unknown.",
            )
        except Exception as error:
            return failure(error, self.name)

    def _prepared(self, call: CallTool, context: RunContext[Any]) -> Callable[..., Any]:
        arguments = with_context(context.context, self.bind, call.args, call.kwargs)
        args, kwargs = self.parameters.to_pass(arguments, context)
        return partial(self.function, *args, **kwargs)

    def call_steps(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Steps[CallOutcome]:
        """Call it with untrusted arguments, outside any run."""
        try:
            if with_context(None, self.arguments_to_approve, args, kwargs) is not None:
                return denial(self.name)
        except Exception as error:
            return failure(error, self.name)
        return (yield from self.invoke(CallTool(self.name, tuple(args), dict(kwargs)), RunContext(None)))

    def arguments_to_approve(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The validated arguments, if this call needs approval."""
        if not self.requires_approval:
            return None
        arguments = self.bind(args, kwargs)
        return None if callable(self.requires_approval) and not self.requires_approval(arguments) else arguments


class _SandboxedDef(Tool[..., Any]):
    """Agents await it, and a direct call blocks as the plain def would."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self.function)["blocking"](*args, **kwargs)


class Toolset(ABC):
    """Tools that are known only once a server has been asked."""

    @property
    def key(self) -> str:
        """A resumed run keeps the tools that were listed under this key. It is stored, so it holds no secret."""
        return type(self).__name__

    @abstractmethod
    def list_tools(self, seconds: float | None) -> Steps[tuple[ToolSpec, ...]]: ...

    @abstractmethod
    def tool(self, spec: ToolSpec) -> Tool[..., Any]:
        """The tool for a listed spec. This does no I/O, so that a replay needs no server."""


@overload
def tool(
    function: Callable[P, T], /, *, sandbox: SandboxSource | None = None, **options: Unpack[ToolOptions]
) -> Tool[P, T]: ...
@overload
def tool(
    *, sandbox: SandboxSource | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, T]], Tool[P, T]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    sandbox: SandboxSource | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Give a function the settings of a `Tool`. A plain function needs no decorator.

    With a runtime as `sandbox`, each call runs there. The function can then use nothing from outside itself.
    """
    if function is None:
        return partial(tool, sandbox=sandbox, **options)
    if sandbox is not None:
        from codeagent.tools.sandboxed import sandboxed

        kind = Tool if inspect.iscoroutinefunction(function) else _SandboxedDef
        return kind(sandboxed(function, sandbox), **options)
    return function.with_options(**options) if isinstance(function, Tool) else Tool(function, **options)


def as_tool(function: Callable[..., Any], name: str | None = None) -> Tool[..., Any]:
    if isinstance(function, Tool) and name in (None, function.name):
        return function
    return tool(function, name=name)


def result_text(value: Any, name: str, images: list[Any] | None = None) -> str:
    """The value's images are added to `images`, if the model is to be shown them."""
    try:
        data = value if isinstance(value, str) else jsonable_for_a_model(value, images)
        return data if isinstance(value, str) or library_of(value) == "PIL" else json.dumps(data, ensure_ascii=False)
    except ValueError as error:
        # Only the type is taken from the error, since a serializer of the user's may have put a secret in it.
        kind, part = type(value).__name__, re.search(r"a value of type (\w+) cannot be written as JSON", str(error))
        what = f"{kind} that holds a {part[1]}" if part and part[1] != kind else kind
        raise ToolError(f"{name} ran, but returned a {what}, which has no JSON form.") from None


def _encoded(images: Sequence[Any], name: str) -> tuple[Image, ...]:
    from codeagent.core.pixels import encoded

    if len(images) > MOST_IMAGES:
        raise ToolError(f"{name} ran, but returned {len(images):,} images, and at most {MOST_IMAGES} can be shown.")
    try:
        return tuple(encoded(image, IMAGE_SIDE, IMAGE_BYTES) for image in images)
    except InputError as error:
        raise ToolError(f"{name} ran, but returned an image that cannot be shown. {error.message}") from None


def failure(error: Exception, name: str) -> CallOutcome:
    """An exception's text may hold secrets, so it goes to the log and only a `ToolError`'s is passed on."""
    if isinstance(error, ToolError):
        return CallOutcome(error_type="ToolError", error_message=error.message)
    log.warning("The tool %s raised %s", name, type(error).__name__, exc_info=error)
    return CallOutcome(error_type=type(error).__name__, error_message=f"{name} failed on the host.")


def denial(name: str) -> CallOutcome:
    return CallOutcome(error_type="PermissionError", error_message=f"This call of {name} was not approved.")


def make_picklable(function: Callable[..., Any]) -> None:
    """Pickle finds a function by its name, where a decorator has put its wrapper. Point it to `name.function`."""
    if inspect.isfunction(function):
        module: Any = sys.modules.get(function.__module__)
        holder = reduce(lambda owner, name: getattr(owner, name, None), function.__qualname__.split("."), module)
        if getattr(holder, "function", None) is function:
            function.__qualname__ += ".function"
