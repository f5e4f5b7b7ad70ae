"""What a client sends to each kind of agent, and what it gets back. Nothing else of a request reaches an agent."""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Tag, create_model

from codeagent.agents.base import BaseAgent
from codeagent.agents.chat import ChatAgent
from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.result import CodeResult, CodeStatus
from codeagent.agents.images.generation import ImageGenerationAgent
from codeagent.agents.images.input import ImageAndText, ImageInputAgent
from codeagent.agents.images.processing import ImageProcessingAgent
from codeagent.agents.parsed import BaseParsedAgent
from codeagent.agents.proxy.method import Arguments, Method
from codeagent.core.jsonable import jsonable
from codeagent.core.response import Response
from codeagent.core.usage import Usage
from codeagent.serve.schemas import documented, has_json_form
from codeagent.typed.output import OutputType

ThreadName = Annotated[str, Field(pattern=r"^[!-~]{1,255}$")]


class Sent(BaseModel):
    """An unknown key is refused, so that a client does not believe it has set a model or a tool."""

    model_config = ConfigDict(extra="forbid", val_json_bytes="base64", ser_json_bytes="base64")


class Turn(Sent):
    role: Literal["user", "assistant"]
    content: str = Field(min_length=1)


class TextRequest(Sent):
    input: Annotated[str, Field(min_length=1), Tag("text")] | Annotated[list[Turn], Field(min_length=1), Tag("turns")]

    def agent_input(self) -> Any:
        return self.input if isinstance(self.input, str) else [turn.model_dump() for turn in self.input]


class ImageRequest(Sent):
    input: str = ""
    images: list[bytes] = Field([], description="Image files, in base64.")

    def agent_input(self) -> Any:
        return [*(ImageAndText("", image) for image in self.images), ImageAndText(self.input)]


class File(BaseModel):
    name: str
    media_type: str
    data: str = Field(description="In base64.")


class Picture(BaseModel):
    text: str
    generated: bool
    image: str | None = Field(description="A PNG file, in base64.")


class Contract:
    """`request` and `reply` are the bodies of an agent's POST. `is_heavy` runs hold a sandbox or decoded images."""

    def __init__(self, agent: BaseAgent[Any, Any]) -> None:
        self._agent = agent
        self.takes_images = isinstance(agent, ImageInputAgent)
        self.is_heavy = isinstance(agent, CodeAgent | ImageInputAgent | ImageGenerationAgent)
        annotation, self._dump = _output_of(agent)
        self.request: type[TextRequest | ImageRequest] = ImageRequest if self.takes_images else TextRequest
        fields: dict[str, Any] = {"output": annotation, "run_id": str, "usage": Usage}
        if isinstance(agent, CodeAgent):
            fields |= {"code": str, "stdout": str, "artifacts": list[File]}
        if agent.store:
            self.request = create_model("ThreadRequest", __base__=self.request, thread=(ThreadName | None, None))
            fields["thread"] = str
        self.reply = create_model(f"{agent.name}Reply", **fields)

    def reply_to(self, response: Response[Any], thread: str | None) -> dict[str, Any]:
        result = response.unwrap()
        reply = {"run_id": response.run_id, "usage": jsonable(response.usage)} | ({"thread": thread} if thread else {})
        if not isinstance(result, CodeResult):
            return {"output": self._dump(self._agent.plain_value(result)), **reply}
        files = [
            {"name": each.name, "media_type": each.media_type, "data": base64.b64encode(each.data).decode()}
            for each in result.artifacts
        ]
        output = self._dump(result.answer) if result.status is CodeStatus.SUCCESS else None
        return {"output": output, **reply, "code": result.code, "stdout": result.stdout, "artifacts": files}


class MethodContract:
    """A method takes its arguments by name, and gives its bare result."""

    def __init__(self, method: Method) -> None:
        self._method = method
        # Numbered, since a parameter may be called `schema` or `_id`, and a pydantic field may not.
        self._parameters = {f"field_{n}": each for n, each in enumerate(method.parameters.visible.parameters.values())}
        fields: dict[str, Any] = {
            field: (
                Annotated[each.annotation, Field(alias=each.name)],
                ... if each.default is each.empty else each.default,
            )
            for field, each in self._parameters.items()
        }
        self.request: type[Sent] = create_model(f"{method.name}_arguments", __base__=Sent, **fields)
        self.reply, self._dump = _typed(method.output)

    def arguments_in(self, request: Sent) -> Arguments:
        """As checked already, so that the user's validators run once. A default of `...` leaves its parameter out."""
        declared = self._method.signature.parameters
        return Arguments(
            (each.name, getattr(request, field))
            for field, each in self._parameters.items()
            if field in request.model_fields_set or declared[each.name].default is not ...
        )

    def reply_to(self, response: Response[Any], thread: str | None) -> Any:
        return self._dump(response.unwrap())


def _output_of(agent: BaseAgent[Any, Any]) -> tuple[Any, Callable[[Any], Any]]:
    """The annotation that documents an agent's answer, and the function that makes JSON data of it."""
    if isinstance(agent, CodeAgent) and not agent.settings.auto_evaluate:
        return None, jsonable
    if isinstance(agent, BaseParsedAgent | CodeAgent) and agent.output:
        return _typed(agent.output)
    if isinstance(agent, ImageGenerationAgent | ImageProcessingAgent):
        return Picture, jsonable
    return str if isinstance(agent, ChatAgent) else Any, jsonable


def _typed(output: OutputType[Any]) -> tuple[Any, Callable[[Any], Any]]:
    return (documented(output), output.dump) if has_json_form(output) else (Any, jsonable)
