"""What all the built-in models share."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from codeagent.core.gate import CallPolicy
from codeagent.core.model import Model
from codeagent.models.prices import listed_context_window
from codeagent.models.providers import Provider
from codeagent.models.settings import Settings


class ProviderModel(Model):
    """A model holds only its settings. Connections, weights and keys from the environment belong to the process."""

    def __init__(self, provider: Provider, name: str, settings: Settings, policy: CallPolicy) -> None:
        self.provider = provider.name
        self.name = name
        self.settings = settings
        self.policy = policy
        self.image_limits = provider.image_limits
        self.tools_displace_schema = provider.tools_displace_schema
        self._arguments = (provider, name, settings, policy)

    @cached_property
    def context_window(self) -> int | None:
        is_listed = self.settings.context_window is None and self._arguments[0].is_vendor
        return listed_context_window(self.provider, self.name) if is_listed else self.settings.context_window

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments
