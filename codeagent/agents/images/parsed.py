"""Images in, a validated value out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from codeagent.agents.hooks import C
from codeagent.agents.images.input import ImageInput, ImageInputAgent, example_turns
from codeagent.agents.parsed import BaseParsedAgent, ParsedOptions, ParsedResponse
from codeagent.core.messages import Message
from codeagent.core.model import Model

T = TypeVar("T")


class ParsedImageAgent(BaseParsedAgent[ImageInput, T, C], ImageInputAgent[ParsedResponse[T]]):
    """A `ParsedAgent` for a vision model. It takes an `ImageAndText`, or a list of them."""

    @overload
    def __init__(
        self, output_type: TypeForm[T], model: Model | str | None = None, **options: Unpack[ParsedOptions[T, C]]
    ) -> None: ...
    @overload
    def __init__(
        self: ParsedImageAgent[Any, C],
        output_type: object,
        model: Model | str | None = None,
        **options: Unpack[ParsedOptions[Any, C]],
    ) -> None: ...
    def __init__(
        self, output_type: object, model: Model | str | None = None, **options: Unpack[ParsedOptions[Any, C]]
    ) -> None:
        super().__init__(output_type, model, **options)

    def example_inputs(self, inputs: Sequence[object]) -> list[Message]:
        return example_turns(inputs, filter(None, self.models_by_role().values()))
