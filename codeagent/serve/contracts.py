"""The request and the reply of each kind of agent, and their schemas. Nothing else of a request reaches an agent."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    Tag,
    TypeAdapter,
    WithJsonSchema,
    create_model,
)
from pydantic_core import core_schema

from codeagent.agents.base import BaseAgent
from codeagent.agents.chat import ChatAgent
from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.attempts import CodeStatus
from codeagent.agents.code.result import CodeResult
from codeagent.agents.document_input import DocumentInputAgent
from codeagent.agents.images.drawing import ImageGenerationAgent, ImageProcessingAgent
from codeagent.agents.images.input import ImageAndText, ImageInputAgent
from codeagent.agents.parsed import BaseParsedAgent
from codeagent.agents.proxy.method import Arguments, Method
from codeagent.agents.proxy.method_agents import MethodAgent
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.jsonable import jsonable
from codeagent.core.response import Response
from codeagent.core.run import ANONYMOUS, new_id
from codeagent.core.usage import Usage
from codeagent.documents.document import Document
from codeagent.identity import agent_marks, served_agent, served_visit
from codeagent.serve.answers import declared_by, for_a_client, note_declarations
from codeagent.serve.runs import Call, Failure, Policy, in_store, read_json
from codeagent.teams import Team, TreeOfThought
from codeagent.teams.workflows import Workflow
from codeagent.typed.output import OutputType
from codeagent.typed.python_schema import ModelSchema

DEEPEST_REFERENCE = 6
MOST_DOCUMENTS = 20
_WITHHELD = "A check doubts this answer. Its words are withheld, because the data is private."

ThreadName = Annotated[str, Field(pattern=r"^[!-~]{1,255}$")]


class ClientMessage(BaseModel):
    """An unknown key is refused, so that a client does not believe it has set a model or a tool."""

    model_config = ConfigDict(extra="forbid", val_json_bytes="base64", ser_json_bytes="base64")


class Turn(ClientMessage):
    role: Literal["user", "assistant"]
    content: str = Field(min_length=1)


class TextRequest(ClientMessage):
    input: Annotated[str, Field(min_length=1), Tag("text")] | Annotated[list[Turn], Field(min_length=1), Tag("turns")]

    def agent_input(self) -> Any:
        return self.input if isinstance(self.input, str) else [turn.model_dump() for turn in self.input]


class UserTurn(Turn):
    role: Literal["user"]


class ThreadTextRequest(TextRequest):
    """The stored thread is the only source of the assistant's turns."""

    input: (
        Annotated[str, Field(min_length=1), Tag("text")] | Annotated[list[UserTurn], Field(min_length=1), Tag("turns")]
    )  # type: ignore[assignment]


class DocumentRequest(TextRequest):
    documents: list[Document] = Field([], max_length=MOST_DOCUMENTS, description="PDF files, in base64.")

    def agent_input(self) -> Any:
        if not self.documents:
            return super().agent_input()
        *earlier, last = [self.input] if isinstance(self.input, str) else super().agent_input()
        return [*earlier, *self.documents, last]


class ThreadDocumentRequest(ThreadTextRequest, DocumentRequest):
    pass


class ImageRequest(ClientMessage):
    input: str = ""
    images: list[bytes] = Field([], description="Image files, in base64.")

    def agent_input(self) -> Any:
        return [*(ImageAndText("", image) for image in self.images), ImageAndText(self.input)]


class TypedRequest(ClientMessage):
    input: Any

    def agent_input(self) -> Any:
        return self.input


Request = TextRequest | ImageRequest | TypedRequest


class File(BaseModel):
    name: str
    media_type: str
    data: str = Field(description="In base64.")


class Picture(BaseModel):
    text: str
    generated: bool
    image: str | None = Field(description="A PNG file, in base64.")


class AgentContract:
    """`request` and `reply` are the bodies of an agent's POST. `is_heavy` runs hold a sandbox or decoded images."""

    def __init__(self, agent: BaseAgent[Any, Any], policy: Policy) -> None:
        self.agent = agent
        self.policy = policy
        self.takes_images = isinstance(agent, ImageInputAgent)
        self.takes_documents = isinstance(agent, DocumentInputAgent)
        self.is_heavy = _is_heavy(agent)
        self.only_writes_code = isinstance(agent, CodeAgent) and not agent.settings.auto_evaluate
        # Elsewhere a reply may turn out to be a draft, to lead up to a tool call, or to be changed by an interceptor.
        self.text_is_answer = type(agent) is ChatAgent and not (agent.tools or agent.toolsets or agent.interceptors)
        annotation, self._dump = _output_of(agent)
        self.has_threads = bool(agent.store or agent.thread_keeper)
        text_request: type[TextRequest] = ThreadTextRequest if self.has_threads else TextRequest
        if self.takes_documents:
            text_request = ThreadDocumentRequest if self.has_threads else DocumentRequest
        self.request: type[Request] = ImageRequest if self.takes_images else text_request
        if agent.input_type:
            self.request = _typed_request(agent)
        fields: dict[str, Any] = {"status": Literal["succeeded"], "output": annotation, "run_id": str, "usage": Usage}
        if isinstance(agent, CodeAgent):
            fields |= {"artifacts": list[File], "explanation": str, "warnings": list[str], "agreement": list[int]}
            if "code" in policy.show:
                fields |= {"code": str, "stdout": str}
            elif self.only_writes_code:
                fields["code"] = str
        if self.has_threads:
            self.request = create_model("ThreadRequest", __base__=self.request, thread=(ThreadName | None, None))
            fields["thread"] = (str | None, None)
        self.reply = create_model(f"{agent.name}Reply", **fields)

    async def call_for(self, request: Request, scope: str) -> Call:
        """An agent that keeps threads starts one, unless the request names it."""
        if thread := vars(request).get("thread"):
            # Only the server names an anonymous thread, and at random, so knowing the name proves who owns it.
            await self.thread_key(thread, scope, may_be_new=scope != ANONYMOUS)
        return self.call(request.agent_input(), scope, thread or (new_id() if self.has_threads else None))

    def typed_input(self, words: str) -> Any:
        """A chat message as the input of an agent that has an `input_type`: the text itself, or the JSON that it is."""
        body = json.dumps({"input": words}) if self.agent.input_type is str else f'{{"input": {words}}}'
        return read_json(self.request, body, advice="The message must be the agent's input, as JSON. ").agent_input()

    async def thread_key(self, name: str, scope: str, *, may_be_new: bool = False) -> int | None:
        """Another agent's thread is refused: a caller could read it through this one, or have that one forge turns."""
        store, keeper = self.agent.store, self.agent.thread_keeper
        advice = "Leave `thread` out to start one, and send back the name in the reply."
        missing = Failure(404, "THREAD_NOT_FOUND", f"There is no such thread. {advice}")
        foreign = Failure(404, "THREAD_NOT_FOUND", "This thread is another agent's. Use another name.")

        def find() -> int | None:
            if keeper:
                if (is_own := keeper.is_of(self.agent, name, scope)) or (is_own is None and may_be_new):
                    return None
                raise missing if is_own is None else foreign
            assert store
            try:
                key = store.thread_rows.find(name, scope)
            except InputError:  # No thread has such a name.
                key = None
            if key is None and not may_be_new:
                raise missing
            own = {self.agent.name: agent_marks(self.agent, is_served=True)}
            # Any run is looked for first: this agent's own may start between the two queries.
            for latest in store.runs(scope=scope, thread=name, limit=1) if key is not None else ():
                is_own = bool(store.run_rows.page(own, None, 1, thread=key))
                # Agents needed no names when format 1 was written, so its threads are open to any.
                if not is_own and store.run_rows.get(latest.run_id, scope).opening.get("format", 1) > 1:
                    raise foreign
            return key

        return await in_store(find)

    def call(self, input: Any, scope: str | None, thread: str | None) -> Call:
        served_agent.set(self.agent)
        note_declarations()
        served_visit.set(new_id() if scope == ANONYMOUS else None)
        return Call(self.agent, input, self._reply_to, self.policy, scope, thread, self.is_heavy)

    def _reply_to(self, response: Response[Any], thread: str | None) -> dict[str, Any]:
        result = response.unwrap()
        reply = {"status": "succeeded", "output": None, "run_id": response.run_id, "usage": jsonable(response.usage)}
        if thread:
            reply["thread"] = thread
        if not isinstance(result, CodeResult):
            return reply | {"output": self._dump(self.agent.plain_value(result))}
        shows_code = "code" in self.policy.show
        reply["artifacts"] = jsonable(result.artifacts)
        shows_print = shows_code or result.is_open
        # The reader's notes name the server's files, and a check may quote the data as printing does.
        warnings = [each if shows_print else _WITHHELD for each in result.warnings if each not in result.notes]
        reply |= {"explanation": result.explanation, "warnings": warnings, "agreement": list(result.agreement)}
        if result.status is CodeStatus.SUCCESS:
            reply["output"] = self._dump(result.answer if shows_code else result.shared_answer)
        else:
            reply["code"] = result.written  # Code that is only written is the answer. This leaves its prefix out.
        return reply | ({"code": result.code, "stdout": result.stdout} if shows_code else {})


class MethodContract:
    """A method takes its arguments by name, and gives its bare result."""

    def __init__(
        self, method: Method, agents_for: Callable[[str | None], Mapping[str, MethodAgent]], policy: Policy
    ) -> None:
        self._method = method
        self._agents_for = agents_for
        self._policy = policy
        self.agent = agents_for(None)[method.name]
        self.request = method.parameters.as_model(f"{method.name}_arguments", ClientMessage)
        self.reply, self._dump = _typed(method.output)

    async def call_for(self, request: ClientMessage, scope: str) -> Call:
        # `Arguments` are not validated again, so the user's validators run once.
        return self.call(Arguments.of(self._method.parameters.arguments_in(request)), scope, None)

    def call(self, input: Any, scope: str | None, thread: str | None) -> Call:
        agent = self._agents_for(scope)[self._method.name]
        return Call(agent, input, lambda response, _: self._dump(response.unwrap()), self._policy, scope, thread)


Contract = AgentContract | MethodContract


def _typed_request(agent: BaseAgent[Any, Any]) -> type[TypedRequest]:
    try:
        request = create_model(f"{agent.name}Request", __base__=TypedRequest, input=agent.input_type)
        request_schema(request)
    except PydanticUserError:
        raise ConfigurationError(f"{agent.name} cannot be served: its input has no JSON form.") from None
    except ConfigurationError as error:
        raise ConfigurationError(f"{agent.name} cannot be served: {error}.") from None
    return request


def _is_heavy(agent: BaseAgent[Any, Any]) -> bool:
    if isinstance(agent, Team):
        return any(_is_heavy(each.agent) for each in agent.members)
    if isinstance(agent, TreeOfThought):
        return agent.runs_code
    return isinstance(agent, CodeAgent | ImageInputAgent | ImageGenerationAgent)


def _output_of(agent: BaseAgent[Any, Any]) -> tuple[Any, Callable[[Any], Any]]:
    """The annotation that documents an agent's answer, and the function that makes JSON data of it."""
    if isinstance(agent, CodeAgent) and not agent.settings.auto_evaluate:
        return None, jsonable
    if isinstance(agent, BaseParsedAgent | CodeAgent) and agent.output:
        return _typed(agent.output)
    if isinstance(agent, ImageGenerationAgent | ImageProcessingAgent):
        return Picture, jsonable
    dump = partial(for_a_client, declared_by(agent))
    if isinstance(agent, Workflow) and _is_plain_data(agent.output_type):
        return agent.output_type, dump
    return str if isinstance(agent, ChatAgent) else Any, dump


def _is_plain_data(annotation: Any) -> bool:
    """Whether its schema describes what a client gets, which it does not if it holds a table or an agent's result."""
    try:
        schema = TypeAdapter(annotation).json_schema(schema_generator=_JsonOnly, mode="serialization")
    except (ConfigurationError, PydanticUserError):
        return False
    return not re.search(r'"title": "(ParsedResponse|Response|Thought)\b', json.dumps(schema))


def _typed(output: OutputType[Any]) -> tuple[Any, Callable[[Any], Any]]:
    if output.annotation is None:
        return Annotated[Any, WithJsonSchema(_inlined(output.normal_schema))], output.dump
    try:
        TypeAdapter(output.annotation).json_schema(schema_generator=_JsonOnly, mode="serialization")
    except (ConfigurationError, PydanticUserError):  # The type holds a table, an array or an image.
        return Any, partial(for_a_client, output.annotation)
    return output.annotation, output.dump


def request_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Raises `ConfigurationError` for a field that a client cannot or must not fill."""
    schema = model.model_json_schema(schema_generator=_JsonOnly)
    if re.search(r'"format": "(file-|directory-)?path"', json.dumps(schema)):
        raise ConfigurationError("it takes a path, which would let a client name a file on the server")
    return _inlined(schema)


class _JsonOnly(ModelSchema):
    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> dict[str, Any]:
        raise ConfigurationError(f"JSON cannot hold its {schema['cls'].__name__}; use bytes or plain data")


def _inlined(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with its references written out, since OpenAPI has no `#/$defs`. A recursive one allows anything."""
    definitions = {f"#/$defs/{name}": each for name, each in schema.get("$defs", {}).items()}

    def written_out(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [written_out(each, within) for each in node]
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref")
        dropped = {"$ref" if isinstance(reference, str) else "", "discriminator" if "oneOf" in node else ""} - {""}
        rest = {key: written_out(each, within) for key, each in node.items() if key not in dropped}
        if not isinstance(reference, str) or reference in within or len(within) == DEEPEST_REFERENCE:
            return rest
        target = written_out(definitions.get(reference, {}), (*within, reference))
        return (
            target | rest
            if isinstance(target, dict) and not target.keys() & rest.keys()
            else rest | {"allOf": [target]}
        )

    root = {key: each for key, each in schema.items() if key not in ("$defs", "$schema", "$id")}
    whole: dict[str, Any] = written_out(root, ())
    return whole
