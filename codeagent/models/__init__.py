"""Language models by name: `get_model("provider:name")`."""

from codeagent.models.providers import DEFAULT_IMAGE_LIMITS, ImageLimits
from codeagent.models.registry import ProviderStatus, get_model, provider_statuses

__all__ = ["DEFAULT_IMAGE_LIMITS", "ImageLimits", "ProviderStatus", "get_model", "provider_statuses"]
