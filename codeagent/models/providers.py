"""The providers, and the settings of their models, as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from codeagent.core.errors import ConfigurationError
from codeagent.core.model import ModelRequest, PdfLimits


@dataclass(frozen=True, slots=True)
class ImageLimits:
    """Caps on the bytes in one image before base64, the pixels on its longest side, and the images in a request.

    Files in the `kept_formats` are sent as they are. Each such tuple begins every longer one, so the least is common.
    """

    max_bytes: int
    max_side: int
    max_count: int
    kept_formats: tuple[str, ...] = ("jpeg", "png")  # llama.cpp's server reads no WebP.


_WITH_WEBP = ("jpeg", "png", "webp")
DEFAULT_IMAGE_LIMITS = ImageLimits(max_bytes=3_750_000, max_side=2000, max_count=20)
DEFAULT_PDF_LIMITS = PdfLimits(max_bytes=20_000_000, max_pages=100)  # In base64, it fits in a request of 32 MB.


@dataclass(frozen=True, slots=True)
class Provider:
    """`url` is the provider's own address, and `url_variable` the environment variable that may name another."""

    name: str
    dialect: str | None = None
    url: str | None = None
    url_variable: str | None = None
    key_variables: tuple[str, ...] = ()
    key_header: str = "authorization"
    is_vendor: bool = False
    tools_displace_schema: bool = False  # The provider enforces an output type only in a request with no tools.
    unsupported_options: tuple[str, ...] = ()
    image_limits: ImageLimits = DEFAULT_IMAGE_LIMITS
    pdf_limits: PdfLimits = DEFAULT_PDF_LIMITS


_ABILITIES = ("reads_images", "reads_pdfs")

PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider(
            "openai",
            dialect="responses",
            url="https://api.openai.com/v1",
            url_variable="OPENAI_BASE_URL",
            key_variables=("OPENAI_API_KEY",),
            is_vendor=True,
            unsupported_options=("seed", "stop"),
            image_limits=ImageLimits(max_bytes=15_000_000, max_side=2048, max_count=500, kept_formats=_WITH_WEBP),
        ),
        Provider(
            "anthropic",
            dialect="anthropic",
            url="https://api.anthropic.com",
            url_variable="ANTHROPIC_BASE_URL",
            key_variables=("ANTHROPIC_API_KEY",),
            is_vendor=True,
            unsupported_options=("seed",),
            image_limits=ImageLimits(max_bytes=3_750_000, max_side=2000, max_count=100, kept_formats=_WITH_WEBP),
        ),
        Provider(
            "google",
            dialect="gemini",
            url="https://generativelanguage.googleapis.com",
            url_variable="GOOGLE_GEMINI_BASE_URL",
            key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
            key_header="x-goog-api-key",
            tools_displace_schema=True,
            is_vendor=True,
            image_limits=ImageLimits(max_bytes=7_000_000, max_side=3072, max_count=500, kept_formats=_WITH_WEBP),
            pdf_limits=PdfLimits(max_bytes=20_000_000, max_pages=1000),
        ),
        Provider(
            "ollama",
            dialect="ollama",
            url="http://127.0.0.1:11434",
            url_variable="OLLAMA_HOST",
            unsupported_options=("reads_pdfs",),
            tools_displace_schema=True,
        ),
        Provider(
            "compatible",
            dialect="chat",
            url_variable="CODEAGENT_BASE_URL",
            key_variables=("CODEAGENT_API_KEY",),
            tools_displace_schema=True,
        ),
        Provider(
            "local",
            tools_displace_schema=True,
            unsupported_options=("base_url", "api_key", "headers", "timeout", "extra_body", "seed", *_ABILITIES),
        ),
        Provider("instructor", unsupported_options=("headers",)),
    )
}


# A pydantic dataclass would check these too, but building its validator would slow every program's first call.
# For each numeric option: its type, its lowest and highest value, and the words for an error.
_NUMBERS: dict[str, tuple[Any, float, float, str]] = {
    "timeout": (int | float, 0.001, math.inf, "a positive number of seconds"),
    "temperature": (int | float, 0, math.inf, "a number, 0 or more"),
    "top_p": (int | float, 0, 1, "a number from 0 to 1"),
    "max_tokens": (int, 1, math.inf, "a positive whole number"),
    "context_window": (int, 1, math.inf, "a positive whole number"),
    "seed": (int, -math.inf, math.inf, "a whole number"),
}
_OTHERS: dict[str, tuple[Any, str]] = {
    "base_url": (str, "a string"),
    "api_key": (str, "a string"),
    "reasoning_effort": (str, "a string"),
    "stop": (Sequence, "a string or a list of strings"),
    "headers": (Mapping, "a dict"),
    "extra_body": (Mapping, "a dict"),
    **dict.fromkeys(_ABILITIES, (bool, "True or False")),
}


@dataclass(frozen=True, slots=True)
class Settings:
    """None leaves the choice to the provider. `timeout` is for a whole reply, or for each silence in a stream.

    Stored evaluation keys are made from the repr, so it must not change.
    """

    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 600.0
    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] | None = None
    reasoning_effort: str | None = None
    context_window: int | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    reads_images: bool | None = field(default=None, repr=False)
    reads_pdfs: bool | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, (kind, lowest, highest, wanted) in _NUMBERS.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, kind) and lowest <= value <= highest):
                raise ConfigurationError(f"The model option {name} must be {wanted}, not {value!r}.")
        for name, (kind, wanted) in _OTHERS.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, kind):  # The value may be a secret, so it is not shown.
                raise ConfigurationError(f"The model option {name} must be {wanted}, not {type(value).__name__}.")
        if self.stop is not None:
            object.__setattr__(self, "stop", [self.stop] if isinstance(self.stop, str) else list(self.stop))

    def temperature_for(self, request: ModelRequest) -> float | None:
        return self.temperature if request.temperature is None else request.temperature
