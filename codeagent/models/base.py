"""What all the built-in models share."""

from __future__ import annotations

from typing import Any

from codeagent.core.gate import CallPolicy
from codeagent.core.model import Model
from codeagent.models.providers import Provider
from codeagent.models.settings import Settings


class ProviderModel(Model):
    """A model holds only its settings. Connections, weights and keys from the environment belong to the process."""

    def __init__(self, provider: Provider, name: str, settings: Settings, policy: CallPolicy) -> None:
        self.provider = provider.name
        self.name = name
        self.settings = settings
        self.policy = policy
        self.context_window = settings.context_window
        self.image_limits = provider.image_limits
        self._arguments = (provider, name, settings, policy)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments
