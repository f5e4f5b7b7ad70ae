"""A builder of objects whose methods a model implements."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import aclosing, closing
from functools import partial, update_wrapper
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, cast

from codeagent.agents.hooks import C, Validator, checked_hook
from codeagent.agents.options import AgentOptions, RunOptions, as_store, reject_unknown
from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import Arguments, Example, Method
from codeagent.agents.proxy.method_agents import AskedMethod, Meter, MethodAgent, MethodMetrics
from codeagent.agents.proxy.state import MemoryState, State, StoredState
from codeagent.agents.tuning import as_tuning
from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.core.events import Event, Finished, ListItem
from codeagent.core.model import Model
from codeagent.core.settings import checked_count
from codeagent.models.registry import NoModel, model_if_chosen
from codeagent.typed.context import with_context

if TYPE_CHECKING:
    from codeagent.sandbox import Runtime

P = TypeVar("P")

_UNSET: Any = object()
_TYPING = ("typing", "typing_extensions")


class ProxyAgent(Generic[P, C]):
    """Implements the methods of a Protocol or a class that have no body, from their signatures and docstrings.

    A reply that fails the return type goes back with its errors, up to `retries` times. With `stateful`, the model
    sees the earlier calls of the same object, and so can simulate a service. `validate(value, ctx)` checks the
    result of every method; a dict gives such a function by the method's name.
    """

    def __init__(
        self,
        protocol: type[P] | Callable[..., P],  # As `type[P]` alone, mypy would refuse a Protocol for being abstract.
        model: Model | str | None = None,
        *,
        retries: int = 2,
        stateful: bool = False,
        validate: Validator[Any, C] | Mapping[str, Validator[Any, C]] | None = None,
        **options: Unpack[AgentOptions[C]],
    ) -> None:
        reject_unknown(options, AgentOptions, "ProxyAgent")
        self.interface = Interface(protocol, stateful=stateful)
        self.model = model_if_chosen(model)
        self.retries = checked_count("retries", retries)
        self.stateful = stateful
        self.name = options.get("name") or self.interface.name
        self.store = as_store(options.get("store"))
        self._options: AgentOptions = {**options, "store": self.store, "tuning": None}
        by_name = validate if isinstance(validate, Mapping) else dict.fromkeys(self.interface.methods, validate)
        self._validators = {
            self._method(name).name: checked_hook("validate", each, "value", "ctx") for name, each in by_name.items()
        }
        tunings: Any = options.get("tuning") or {}
        if not isinstance(tunings, Mapping):
            if len(self.interface.methods) > 1:
                raise ConfigurationError('A tuning is for one method. Give it as in tuning={"method": tuning}.')
            tunings = dict.fromkeys(self.interface.methods, tunings)
        self._tunings = {self._method(name).name: as_tuning(each) for name, each in tunings.items()}
        self._examples: dict[str, list[Example]] = {name: [] for name in self.interface.methods}
        self._meters = {name: Meter() for name in self.interface.methods}
        self._compiled: dict[str, MethodAgent] = {}

    def __repr__(self) -> str:
        return f"<ProxyAgent for {self.name} on {self.model.id}>"

    @property
    def metrics(self) -> dict[str, MethodMetrics]:
        """The totals so far by method name, over all the objects made here."""
        return {name: meter.total for name, meter in self._meters.items()}

    def create(self, /, *args: Any, context: C = _UNSET, scope: str | None = _UNSET, **kwargs: Any) -> P:
        """A new object, unaffected by later examples or compiling. All its calls have this `context` and `scope`.

        The other arguments go to the class's `__init__`, and so do those two if it takes them.
        """
        proxy: P = _instance(self.interface, self.method_agents(), args, kwargs, context, scope)
        return proxy

    def method_agents(self) -> dict[str, MethodAgent]:
        """The methods of one new object, each as an agent that takes a dict of arguments by name."""
        return self._agents(MemoryState() if self.stateful else None)

    def state(self, name: str = "default", *, scope: str | None = None) -> SharedState[P, C]:
        """A state in the store, shared by every process that names it. A server uses "default" in a caller's scope."""
        if not self.stateful or self.store is None:
            raise ConfigurationError(
                f'{self.name} has no state to share. Build it with stateful=True and store=Store("codeagent.db").'
            )
        state = StoredState(self.store, self.name, name, scope)
        return SharedState(self.interface, state, partial(self._agents, state))

    def add_example(self, result: object, call: Callable[[P], object]) -> Self:
        """Say what a call should give: `add_example("negative", lambda p: p.mood("It broke"))`."""
        example = self.interface.example(result, call)
        if example.method.name in self._compiled:
            raise ConfigurationError(f"{example.method.name} is compiled already. Add its examples before compile().")
        self._examples[example.method.name].append(example)
        return self

    def compile(self, *method_names: str, directory: str | PathLike[str], runtime: Runtime | None = None) -> Self:
        """Have these methods, or all, run as code in a sandbox with no model call.

        The code is loaded from `directory`, or else written by the model and saved there. It must pass every example.
        """
        from codeagent.agents.proxy.compiled import CompiledMethod, Compiler

        if self.stateful:
            raise ConfigurationError("A stateful method cannot be compiled: each call would get a fresh sandbox.")
        methods = [self._method(name) for name in method_names or self.interface.methods]
        # The compilers are built first, so that a method with too few examples is refused before any model call.
        compilers = [
            Compiler(self.interface, each, self._examples[each.name], self.model, runtime, **self._options_of(each))
            for each in methods
        ]
        for method, compiler in zip(methods, compilers, strict=True):
            program, meter = compiler.load_or_write(Path(directory)), self._meters[method.name]
            self._compiled[method.name] = CompiledMethod(
                program,
                method,
                meter,
                self.model,
                validate=self._validators.get(method.name),
                **self._options_of(method),
            )
        return self

    def _method(self, name: str) -> Method:
        if name not in self.interface.methods:
            known = ", ".join(self.interface.methods)
            raise ConfigurationError(f"{name!r} is not among the methods that the model implements: {known}.")
        return self.interface.methods[name]

    def _agents(self, state: State | None) -> dict[str, MethodAgent]:
        methods = self.interface.methods.items()
        return {name: self._compiled.get(name) or self._asked(method, state) for name, method in methods}

    def _asked(self, method: Method, state: State | None) -> AskedMethod:
        if isinstance(self.model, NoModel):
            self.model.refuse()
        return AskedMethod(
            self.interface,
            method,
            self._meters[method.name],
            self.model,
            examples=self._examples[method.name],
            retries=self.retries,
            state=state,
            validate=self._validators.get(method.name),
            **self._options_of(method) | {"tuning": self._tunings.get(method.name)},
        )

    def _options_of(self, method: Method) -> AgentOptions:
        return {**self._options, "name": f"{self.name}.{method.name}"}


class SharedState(Generic[P, C]):
    """What `ProxyAgent.state` gives. All objects and agents made from it work on the same state."""

    def __init__(self, interface: Interface, state: StoredState, agents: Callable[[], dict[str, MethodAgent]]) -> None:
        self._interface = interface
        self._scope = state.scope
        self._rows = state.rows()
        self.method_agents = agents

    def create(self, /, *args: Any, context: C = _UNSET, scope: str | None = _UNSET, **kwargs: Any) -> P:
        """As `ProxyAgent.create`. The calls have the state's own scope."""
        if scope not in (_UNSET, None, self._scope) and not _init_takes(self._interface.cls, "scope"):
            raise ConfigurationError(f"This state is not in the scope {scope!r}. Use proxy.state(scope={scope!r}).")
        kwargs |= {"scope": scope} if scope is not _UNSET and _init_takes(self._interface.cls, "scope") else {}
        proxy: P = _instance(self._interface, self.method_agents(), args, kwargs, context, _UNSET)
        return proxy

    def delete(self) -> bool:
        """Forget its calls and their runs, so that the next call starts afresh. False if there was no such state."""
        return self._rows.delete()

    async def delete_async(self) -> bool:
        return await asyncio.to_thread(self.delete)


def _instance(
    interface: Interface, agents: dict[str, MethodAgent], args: Any, kwargs: dict[str, Any], context: Any, scope: Any
) -> Any:
    given = {name: value for name, value in (("context", context), ("scope", scope)) if value is not _UNSET}
    own = {name: value for name, value in given.items() if _init_takes(interface.cls, name)}
    if not isinstance(given.get("scope"), str | None):
        if "scope" not in own:
            raise ConfigurationError(f"scope= takes text, not a {type(scope).__name__}.")
        del given["scope"]  # It means something else to the class.
    functions = {name: _as_function(agent, cast("RunOptions", given)) for name, agent in agents.items()}
    return interface.instantiate(functions, *args, **kwargs, **own)


def _init_takes(cls: type, name: str) -> bool:
    """A Protocol's own `__init__` takes anything, and does nothing with it."""
    inits = (vars(each)["__init__"] for each in cls.__mro__ if "__init__" in vars(each))
    init = next((each for each in inits if inspect.isfunction(each) and each.__module__ not in _TYPING), None)
    parameters = inspect.signature(init).parameters.values() if init else ()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def _as_function(agent: MethodAgent, options: RunOptions) -> Callable[..., Any]:
    """The agent as a Python method of the declared kind: plain, async, or an iterator of either sort."""
    method = agent.method

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return with_context(options.get("context"), method.bind, args, kwargs)

    def plain(self: object, /, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(args, kwargs)
        return _items(agent, arguments, options) if method.is_iterator else agent.answer(arguments, **options)

    async def coroutine(self: object, /, *args: Any, **kwargs: Any) -> Any:
        result = await agent.answer_async(bind(args, kwargs), **options)
        return (item for item in result) if method.is_iterator else result

    def async_iterator(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return _AsyncItems(_items_async(agent, bind(args, kwargs), options))

    function = async_iterator if method.is_async_iterator else coroutine if method.is_coroutine else plain
    vars(function).update(method_agent=agent, run_options=options)  # For `evaluate`.
    return update_wrapper(function, method.function, updated=())  # Not the stub's `__dict__`: it may say abstract.


def _items(agent: MethodAgent, arguments: Arguments, options: RunOptions) -> Generator[Any, None, None]:
    if not agent.streams_items:
        yield from agent.answer(arguments, **options)
        return
    items = _ItemFilter(agent)
    with closing(agent.stream(arguments, **options)) as events:
        for event in events:
            yield from items.new_items(event)


async def _items_async(agent: MethodAgent, arguments: Arguments, options: RunOptions) -> AsyncGenerator[Any, None]:
    if not agent.streams_items:
        for item in await agent.answer_async(arguments, **options):
            yield item
        return
    items = _ItemFilter(agent)
    async with aclosing(agent.stream_async(arguments, **options)) as events:
        async for event in events:
            for item in items.new_items(event):
                yield item


class _ItemFilter:
    """Picks the items not yet given out. A retry counts only if it begins with the items that were."""

    def __init__(self, agent: MethodAgent) -> None:
        self._agent = agent
        self._given: list[Any] = []  # As JSON data, since the caller may change the items themselves.
        self._agrees = True

    def new_items(self, event: Event) -> list[Any]:
        if isinstance(event, ListItem) and event.depth == 0:
            return [event.value] if self._is_next(event) else []
        if isinstance(event, Finished) and event.depth == 0:
            self._confirm(event)
        return []

    def _is_next(self, item: ListItem) -> bool:
        data = self._agent.method.output.dump([item.value])
        self._agrees = self._agrees or item.index == 0
        if item.index < len(self._given):
            self._agrees = self._agrees and data == self._given[item.index]
            return False
        if self._agrees:
            self._given.append(data)
        return self._agrees

    def _confirm(self, end: Finished[list[Any]]) -> None:
        if len(end.response.unwrap()) == len(self._given) and self._agrees:
            return
        self._agent.meter.add(MethodMetrics(failures=1))
        error = ParseError(
            f"{self._agent.name} had given {len(self._given)} items when the model changed its answer, so discard "
            "them. The final list is in this error's `response.content`. To get only final items, return a list."
        )
        error.response = end.response
        raise error


class _AsyncItems(AsyncGenerator[Any, None]):
    """An async iterator that can also be awaited, as type checkers require of an `async def` with no `yield`."""

    def __init__(self, items: AsyncGenerator[Any, None]) -> None:
        self._items = items

    def __await__(self) -> Generator[None, None, Self]:
        yield from ()
        return self

    async def asend(self, value: None) -> Any:
        return await self._items.asend(value)

    async def athrow(self, *error: Any) -> Any:
        return await self._items.athrow(*error)

    async def aclose(self) -> None:
        await self._items.aclose()
