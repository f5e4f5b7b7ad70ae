"""Methods that load from their files need no model, so choosing none is an error only once one is wanted."""

from typing import NoReturn

from codeagent.core.errors import ConfigurationError
from codeagent.core.model import Model
from codeagent.core.usage import Usage
from codeagent.models import get_model


class NoModel(Model):
    provider, name = "none", "none"

    def __init__(self, how_to_choose: str) -> None:
        self._how_to_choose = how_to_choose

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise ConfigurationError(self._how_to_choose)

    complete = complete_async = stream = stream_async = refuse

    def cost(self, usage: Usage) -> float:
        return 0.0


def model_if_chosen(model: Model | str | None) -> Model:
    try:
        return get_model(model)
    except ConfigurationError as error:
        if model is not None:
            raise
        return NoModel(error.message)
