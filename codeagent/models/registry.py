"""From a string such as "openai:NAME" to a model."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NoReturn

from codeagent.core.errors import ConfigurationError
from codeagent.core.gate import CallPolicy
from codeagent.core.model import Model
from codeagent.core.usage import Usage
from codeagent.models.base import ProviderModel
from codeagent.models.providers import PROVIDERS, Provider, Settings

DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM3-3B"

_POLICY_OPTIONS = [option.name for option in fields(CallPolicy)]
_SETTINGS_OPTIONS = [option.name for option in fields(Settings)]
_HOW_TO_CHOOSE = """Pass model="provider:name" (--model on the command line), or set CODEAGENT_MODEL:
  openai:NAME, anthropic:NAME, google:NAME   with the vendor's API key in the environment
  ollama:NAME                                a model that your Ollama has pulled
  compatible:NAME                            the Chat Completions server at CODEAGENT_BASE_URL
  local, local:HUB_NAME_OR_FOLDER            in this process, with no key and no server
  instructor:VENDOR/NAME                     another vendor, through instructor"""


def get_model(spec: str | Model | None = None, **options: Any) -> Model:
    """The model that `spec`, or else $CODEAGENT_MODEL, names. Nothing is contacted or loaded until the first call.

    The options are the fields of `Settings` and `CallPolicy`; None counts as not given.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(spec, Model):
        if options:
            raise ConfigurationError(f"{spec!r} is already built; to set {', '.join(options)}, pass its name instead.")
        return spec
    if spec is None and not (spec := os.environ.get("CODEAGENT_MODEL")):
        raise ConfigurationError(f"No model was chosen. {_HOW_TO_CHOOSE}")
    if not isinstance(spec, str):
        raise ConfigurationError(f"A model is a string or a Model, not {type(spec).__name__}. {_HOW_TO_CHOOSE}")
    return _build(spec, options) if options else _shared(spec)


@lru_cache(maxsize=256)
def _shared(spec: str) -> Model:
    return _build(spec, {})


def _build(spec: str, options: dict[str, Any]) -> Model:
    provider, name = _split(spec)
    known = [name for name in _SETTINGS_OPTIONS + _POLICY_OPTIONS if name not in provider.unsupported_options]
    if unknown := [name for name in options if name not in known]:
        raise ConfigurationError(f"{provider.name} has no option {unknown[0]!r}. Its options: {', '.join(known)}.")
    settings = Settings(**{name: options[name] for name in _SETTINGS_OPTIONS if name in options})
    policy = CallPolicy(**{name: options[name] for name in _POLICY_OPTIONS if name in options})
    return _model_class(provider)(provider, name, settings, policy)


def _split(spec: str) -> tuple[Provider, str]:
    prefix, _, name = (piece.strip() for piece in spec.partition(":"))
    if (provider := PROVIDERS.get(prefix.lower())) is None:
        raise ConfigurationError(f"The model {spec!r} does not start with a known provider. {_HOW_TO_CHOOSE}")
    if not name and provider.name != "local":
        raise ConfigurationError(f'{spec!r} names a provider but no model. Write "{provider.name}:NAME".')
    return provider, name or DEFAULT_LOCAL_MODEL


def _model_class(provider: Provider) -> type[ProviderModel]:
    if provider.name == "local":
        from codeagent.models.local import LocalModel

        return LocalModel
    if provider.name == "instructor":
        from codeagent.models.bridge import InstructorModel

        return InstructorModel
    from codeagent.models.remote import RemoteModel

    return RemoteModel


def model_identity(model: Model) -> list[Any]:
    """Which model this is: its id, its settings and its server, since one name may differ between two servers.

    Stored evaluation keys are made from it, so it must not change. It raises if the address or the key is missing.
    """
    from codeagent.models.endpoint import Endpoint

    settings, provider = getattr(model, "settings", None), PROVIDERS.get(model.provider)
    if not isinstance(settings, Settings) or provider is None:
        return [model.id]
    address = Endpoint(provider, settings).address() if provider.dialect else None
    abilities = [settings.reads_images, settings.reads_pdfs]
    identity: list[Any] = [model.id, repr(settings), address.origin + address.path if address else settings.base_url]
    return identity if abilities == [None, None] else identity + abilities


@dataclass(frozen=True, slots=True)
class ProviderStatus:
    """`detail` says what was found, or what to do. It never holds a key."""

    name: str
    configured: bool
    detail: str


def provider_statuses() -> list[ProviderStatus]:
    """Whether each provider could be used with no options, judged without contacting anything."""
    return [ProviderStatus(name, *_status(provider)) for name, provider in PROVIDERS.items()]


def _status(provider: Provider) -> tuple[bool, str]:
    from codeagent.models.endpoint import Endpoint

    if provider.name == "local":
        installed = find_spec("mistralrs") is not None
        return installed, "mistralrs is installed" if installed else 'needs: pip install ".[local]"'
    if provider.name == "instructor":
        return False, "needs the chosen vendor's own package and key"
    try:
        address = Endpoint(provider, Settings()).address()
    except ConfigurationError as error:
        return False, error.message
    if provider.name == "ollama":
        from shutil import which

        if not (which("ollama") or os.environ.get("OLLAMA_HOST")):
            return False, "install Ollama, or set OLLAMA_HOST"
    return True, f"calls {address.origin}"


class NoModel(Model):
    """Stands in where no model was chosen, and raises only if it is called."""

    provider, name = "none", "none"

    def __init__(self, how_to_choose: str) -> None:
        self._how_to_choose = how_to_choose

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise ConfigurationError(self._how_to_choose)

    complete = complete_async = stream = stream_async = refuse

    def cost(self, usage: Usage) -> float:
        return 0.0


def model_if_chosen(model: Model | str | None) -> Model:
    """Like `get_model`, but a `NoModel` when `model` is None and the environment names no usable one."""
    try:
        return get_model(model)
    except ConfigurationError as error:
        if model is not None:
            raise
        return NoModel(error.message)
