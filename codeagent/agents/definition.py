"""An agent's settings, and the methods that a subclass writes."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, Unpack

from codeagent.agents.describer import Describer
from codeagent.agents.dialogue import to_messages
from codeagent.agents.hooks import C, PromptFunction, checked_hook
from codeagent.agents.options import (
    AgentOptions,
    as_store,
    reject_unknown,
)
from codeagent.agents.outline import outline_of
from codeagent.agents.remembering import LessonKeeper, LongTermMemory, ThreadKeeper, VersionKeeper
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.core.history import Turn
from codeagent.core.limits import Limits, require_price
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.models.registry import NoModel, get_model, model_if_chosen
from codeagent.tools import Toolset, as_tool
from codeagent.tools.calls import by_name
from codeagent.tools.tool import result_text

if TYPE_CHECKING:
    from codeagent.agents.tuning import Tuning

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")

# These decide whether a run succeeds, or who hears of it, but not what a successful one gives.
_NOT_DECIDING = {"limits", "store", "runtime", "approver", "approve", "on_event", "tracing", "_arguments"}
_NOT_DECIDING |= {"long_term_memory", "thread_keeper", "insights", "prompts"}  # They say only where things are kept.
_HOOKS = ("prompt_function", "validator")


class AgentDefinition(ABC, Generic[I, R, C]):
    """The half of `BaseAgent` that says what an agent is."""

    needs_model: ClassVar[bool] = False  # Whether building it with no model is an error, and not only calling one.
    opens_slowly: ClassVar[bool] = False  # Whether its opening messages take too long to write on an event loop.
    private = False  # Whether its model may see no value of the data.
    symbols: Mapping[str, Any] = MappingProxyType({})
    prompt_function: PromptFunction[C] | None = None  # Its text follows the `instructions`, and `prompt` is empty.
    insights: LessonKeeper | None = None
    prompts: VersionKeeper | None = None
    long_term_memory: LongTermMemory | None = None
    thread_keeper: ThreadKeeper | None = None
    tuning: Tuning | None = None
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        agent = super().__new__(cls)
        agent._arguments = args, kwargs  # For `replace`.
        return agent

    def __init__(self, model: Model | str | None = None, **options: Unpack[AgentOptions[C]]) -> None:
        reject_unknown(options, AgentOptions, type(self).__name__)
        fallback, tools = options.get("fallback_model"), options.get("tools", ())
        self.model = get_model(model) if self.needs_model else model_if_chosen(model)
        self.fallback_model = None if fallback is None else get_model(fallback)
        prompt = options.get("prompt") or ""
        self.prompt = "" if callable(prompt) else prompt
        if callable(prompt):
            self.prompt_function = checked_hook("prompt", prompt, "ctx")
        if (tuning := options.get("tuning")) is not None:
            from codeagent.agents.tuning import as_tuning

            self.tuning = as_tuning(tuning)
        self.name = options.get("name") or type(self).__name__
        self.temperature = options.get("temperature")
        self.tools = tuple(by_name(as_tool(each) for each in tools if not isinstance(each, Toolset)).values())
        self.toolsets = tuple(each for each in tools if isinstance(each, Toolset))
        self.limits = options.get("limits") or Limits()
        self.store = as_store(options.get("store"))
        self.long_term_memory, self.thread_keeper = options.get("memory"), options.get("history")
        self.insights, self.prompts = options.get("insights"), options.get("prompts")
        if self.store and self.thread_keeper:
            raise ConfigurationError(
                "A store keeps threads itself, beside their runs. Give store= or history=, not both."
            )
        self.describer = options.get("describer") or Describer()
        self.approver = options.get("approver")
        self.on_event = options.get("on_event")
        self.interceptors = tuple(options.get("interceptors", ()))
        self.tracing = options.get("tracing")
        if self.limits.dollars is not None:
            require_price(self.model)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise AttributeError(f"Agents are immutable, so {name!r} cannot be changed. Use agent.replace(...).")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<{self.name}>" if isinstance(self.model, NoModel) else f"<{self.name} on {self.model.id}>"

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings, which are any keywords of the constructor. It shares the model and the store."""
        args, kwargs = self._arguments
        parameters = inspect.signature(type(self).__init__).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        given |= {name: getattr(self, name) for name in ("fallback_model", "store") if name in given}
        if self._model_id and "model" in {*given, *(each.name for each in parameters)}:
            given["model"] = self.model
        given.pop("tuning", None)
        given |= settings
        if further := args[len(names) :]:  # Those of a `*args`, which must follow the others by position.
            further = (*map(given.pop, names), *further)
        other = type(self)(*further, **given)
        if self.tuning and "tuning" not in given:
            other.__dict__["tuning"] = self.tuning
        return other if "model" in given or not self._model_id else other.with_model(self.model)

    def with_model(self, model: Model | str) -> Self:
        other = copy.copy(self)
        other.__dict__["model"] = get_model(model)
        return other

    def with_tuning(self, tuning: Tuning) -> Self:
        """A copy that builds and reads nothing again. It has no `prompts`, whose version would hide the tuning."""
        other, (args, kwargs) = copy.copy(self), self._arguments
        kwargs = {name: value for name, value in kwargs.items() if name != "prompts"}
        other.__dict__.update(tuning=tuning, prompts=None, _arguments=(args, kwargs))
        return other

    def deciding_settings(self) -> dict[str, Any]:
        """The attributes that determine what a successful run gives."""
        return {
            name: outline_of(value) if name in _HOOKS and callable(value) else value
            for name, value in sorted(vars(self).items())
            if name not in _NOT_DECIDING
            and not (name in _HOOKS and value is None)  # An agent without one keeps the identity that stores know.
            and not isinstance(getattr(type(self), name, None), cached_property)
        }

    @property
    def _model_id(self) -> str:
        return "" if isinstance(self.model, NoModel) else self.model.id

    # What a subclass writes.

    @abstractmethod
    def flow(self, input: I, messages: list[Message], run: Run) -> Flow[R]:
        """The agent's logic: yield effects, starting from the opening `messages`, and return the result."""

    def instructions(self, run: Run) -> str:
        """The system prompt."""
        return self.prompt

    def instructions_for(self, input: I, run: Run) -> str:
        """The system prompt, where it depends on the input."""
        return self.instructions(run)

    def example_messages(self) -> Sequence[Message]:
        """Messages that come between the system prompt and the history."""
        return ()

    def example_reply(self, output: Any, run: Run) -> Message:
        """The model's turn in an example of a `Tuning`."""
        from codeagent.agents.tuning import NoExamples

        raise NoExamples(f"{self.name} takes no examples, only instructions.")

    def input_messages(self, input: I, run: Run) -> list[Message]:
        return to_messages(input)

    def input_from(self, messages: list[Message]) -> Any:
        """What a replayed or resumed `flow` gets for an input that has no JSON form, given its `input_messages`."""
        return messages

    def models_by_role(self) -> dict[str, Model | None]:
        """The models that the flow's calls may name."""
        return {"main": None if isinstance(self.model, NoModel) else self.model, "fallback": self.fallback_model}

    def complete_run(self, run: Run) -> Run:
        """The run that the opening messages and the flow get. Its toolsets are loaded by now."""
        return run

    def plain_value(self, result: R) -> Any:
        """The answer alone, without the record of how it was reached: what a calling agent or a client gets."""
        return result

    def subject(self) -> Any:
        """JSON that says which data it works on. Lessons are recalled only by an agent of the same name and subject."""
        return sorted(self.symbols)

    def own_words(self, input: I) -> str | None:
        """The question, if `input_messages` puts more around it."""
        return None

    def turn(self, asked: Turn, result: R, run: Run) -> Turn:
        """What a thread keeps of a run: the input and what followed, or only the last reply of another dialogue."""
        exchange, question = run.log.last_exchange, asked.messages
        end = len(self.example_messages()) + len(run.history.messages) + len(question)
        # A system prompt moves the input on by one, and a tuning's examples by some more.
        places = range(len(exchange) if self.tuning or self.prompts else end + 1, end - 1, -1)
        start = next((at for at in places if exchange[at - len(question) : at] == question), -1)
        messages = [message for message in (*question, *exchange[start:]) if message.role != "system"]
        turn = replace(asked, messages=tuple(messages[:-1] if messages[-1].tool_calls else messages))
        if run.log.has_last_word and not (isinstance(result, str) and result not in messages[-1].text):
            return turn
        try:
            return turn.answered(result_text(self.plain_value(result), self.name))
        except ToolError:
            return turn.answered(f"(A {type(result).__name__}.)")
