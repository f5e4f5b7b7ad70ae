"""A function of the user's that runs in a fresh sandbox at each call. Only its source and its arguments go there."""

from __future__ import annotations

import ast
import builtins
import inspect
import symtable
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial, wraps
from typing import Any

from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Io, Steps
from codeagent.core.errors import ConfigurationError, ErrorCode, ToolError
from codeagent.core.execution import Execution, Opaque, SandboxSource
from codeagent.core.jsonable import leaves
from codeagent.tools.signature import FunctionParameters
from codeagent_guest.symbols import host_failure


def sandboxed(function: Callable[..., Any], runtime: SandboxSource) -> Callable[..., Any]:
    """An async function. Unlike a thread, a call of it can be cancelled, so a timeout ends the sandbox."""
    if getattr(runtime, "language", None) != "python" or isinstance(runtime, type):
        raise ConfigurationError(f"sandbox={runtime!r} is not a runtime for Python, such as default_runtime().")
    code, signature = _code_of(function), inspect.signature(function)

    def steps(*args: Any, **kwargs: Any) -> Steps[Any]:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        # A model may choose the arguments. Within this pair, a path among them does not become readable.
        symbols = {"_arguments": (bound.args, bound.kwargs)}
        with closing((yield from Io(partial(runtime.open, symbols), partial(runtime.open_async, symbols)))) as sandbox:
            sandbox.start(code)
            while not isinstance(done := (yield from Io(sandbox.advance, sandbox.advance_async)), Execution):
                pass
        return _value_of(done, function.__name__)

    @wraps(function)
    async def in_sandbox(*args: Any, **kwargs: Any) -> Any:
        return await async_driver.finish(steps(*args, **kwargs))

    vars(in_sandbox)["blocking"] = lambda *args, **kwargs: sync_driver.finish(steps(*args, **kwargs))
    return in_sandbox


def _value_of(done: Execution, name: str) -> Any:
    if done.error and done.error.code is ErrorCode.SANDBOX_EXECUTION_FAILED:
        error = host_failure(done.error.type, done.error.message)
        error.add_note(f"In the sandbox:\n{done.error.traceback}")
        raise error
    if done.error:
        raise ToolError(f"{name} was stopped. {done.error.message}")
    if opaque := next((each for each in leaves(done.value) if isinstance(each, Opaque)), None):
        raise ToolError(f"{name} returned a {opaque.type}, and only data can leave a sandbox.")
    return done.value


def _code_of(function: Callable[..., Any]) -> str:
    """Its definition, without what is worked out on the host, and a call of it."""
    name = getattr(function, "__name__", repr(function))
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__") or is_generator or name == "<lambda>":
        raise ConfigurationError(f"{name} cannot run in a sandbox. Only a plain def can, with no other decorator.")
    try:
        source = inspect.getsource(function)
    except OSError:
        raise ConfigurationError(f"{name} cannot run in a sandbox, because its source cannot be found.") from None
    # To dedent the source would change the texts in it that span lines.
    definition: Any = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source).body[0]
    definition = definition.body[0] if isinstance(definition, ast.If) else definition
    parameters = definition.args
    for parameter in (node for node in ast.walk(parameters) if isinstance(node, ast.arg)):
        parameter.annotation = None
    # Only a call of itself needs the defaults, since the host fills them in.
    if name not in {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}:
        parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    definition.decorator_list, definition.returns = [], None
    code = ast.unparse(definition)
    read = set(function.__code__.co_freevars)
    with suppress(SyntaxError):  # It has a `nonlocal` name, which is among those.
        names = _globals_in(symtable.symtable(code, name, "exec"))
        read |= {each for each in names if each in function.__globals__ or not hasattr(builtins, each)}
    on_host = (
        inspect.signature(function).parameters.keys() - FunctionParameters(function, name).visible.parameters.keys()
    )
    if used := sorted((read - {name}) | on_host | ({"self", "cls"} & set(function.__code__.co_varnames[:1]))):
        raise ConfigurationError(
            f"{name} cannot run in a sandbox, because it uses {', '.join(used)} from outside itself. "
            "Import modules inside the function, and pass data as arguments."
        )
    call = f"{name}(*_arguments[0], **_arguments[1])"
    return f"{code}\n__import__('asyncio').run({call})" if inspect.iscoroutinefunction(function) else f"{code}\n{call}"


def _globals_in(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _globals_in(inner)
