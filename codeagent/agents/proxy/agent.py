"""A builder of objects whose methods a model implements."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from codeagent.agents.options import AgentOptions, as_store, checked_count, reject_unknown
from codeagent.agents.proxy.calling import as_function
from codeagent.agents.proxy.examples import Example, record_example
from codeagent.agents.proxy.history import History
from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import Method
from codeagent.agents.proxy.method_agents import AskedMethod, MethodAgent
from codeagent.agents.proxy.metrics import Meter, MethodMetrics
from codeagent.core.errors import ConfigurationError
from codeagent.core.model import Model
from codeagent.models.registry import NoModel, model_if_chosen

if TYPE_CHECKING:
    from codeagent.sandbox import Runtime

P = TypeVar("P")


class ProxyAgent(Generic[P]):
    """Implements the methods of a Protocol or a class that have no body, from their signatures and docstrings.

    A reply that fails the return type goes back with its errors, up to `retries` times. With `stateful`, the model
    sees the earlier calls of the same object, and so can simulate a service.
    """

    def __init__(
        self,
        protocol: type[P] | Callable[..., P],  # As `type[P]` alone, mypy would refuse a Protocol for being abstract.
        model: Model | str | None = None,
        *,
        retries: int = 2,
        stateful: bool = False,
        **options: Unpack[AgentOptions],
    ) -> None:
        reject_unknown(options, AgentOptions, "ProxyAgent")
        self.interface = Interface(protocol, stateful=stateful)
        self.model = model_if_chosen(model)
        self.retries = checked_count("retries", retries)
        self.stateful = stateful
        self.name = options.get("name") or self.interface.name
        self._options: AgentOptions = {**options, "store": as_store(options.get("store"))}
        self._examples: dict[str, list[Example]] = {name: [] for name in self.interface.methods}
        self._meters = {name: Meter() for name in self.interface.methods}
        self._compiled: dict[str, MethodAgent] = {}

    def __repr__(self) -> str:
        return f"<ProxyAgent for {self.name} on {self.model.id}>"

    @property
    def metrics(self) -> dict[str, MethodMetrics]:
        """The totals so far by method name, over all the objects made here."""
        return {name: meter.total for name, meter in self._meters.items()}

    def create(self, /, *args: Any, **kwargs: Any) -> P:
        """An object that later changes to this builder do not reach. The arguments go to the class's `__init__`."""
        functions = {name: as_function(agent) for name, agent in self.method_agents().items()}
        proxy: P = self.interface.instantiate(functions, *args, **kwargs)
        return proxy

    def method_agents(self) -> dict[str, MethodAgent]:
        """The methods of one new object, each as an agent that takes a dict of arguments by name."""
        history = History() if self.stateful else None
        methods = self.interface.methods.items()
        return {name: self._compiled.get(name) or self._asked(method, history) for name, method in methods}

    def add_example(self, result: object, call: Callable[[P], object]) -> Self:
        """Say what a call should give: `add_example("negative", lambda p: p.mood("It broke"))`."""
        example = record_example(self.interface, result, call)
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
        # All are built first, so that one with too few examples is refused before any is paid for.
        compilers = [
            Compiler(self.interface, each, self._examples[each.name], self.model, runtime, **self._options_of(each))
            for each in methods
        ]
        for method, compiler in zip(methods, compilers, strict=True):
            program, meter = compiler.load_or_write(Path(directory)), self._meters[method.name]
            self._compiled[method.name] = CompiledMethod(program, method, meter, self.model, **self._options_of(method))
        return self

    def _method(self, name: str) -> Method:
        if name not in self.interface.methods:
            known = ", ".join(self.interface.methods)
            raise ConfigurationError(f"{name!r} is not among the methods that the model implements: {known}.")
        return self.interface.methods[name]

    def _asked(self, method: Method, history: History | None) -> AskedMethod:
        if isinstance(self.model, NoModel):
            self.model.refuse()
        return AskedMethod(
            self.interface,
            method,
            self._meters[method.name],
            self.model,
            examples=self._examples[method.name],
            retries=self.retries,
            history=history,
            **self._options_of(method),
        )

    def _options_of(self, method: Method) -> AgentOptions:
        return {**self._options, "name": f"{self.name}.{method.name}"}
