"""The providers, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ImageLimits:
    """What a model takes: bytes in one image before base64, pixels on its longest side, and images in a request."""

    max_bytes: int
    max_side: int
    max_count: int


DEFAULT_IMAGE_LIMITS = ImageLimits(max_bytes=3_750_000, max_side=2000, max_count=20)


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
    tools_displace_schema: bool = False  # It enforces an output's type only in a request with no tools.
    unsupported_options: tuple[str, ...] = ()
    image_limits: ImageLimits = DEFAULT_IMAGE_LIMITS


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
            image_limits=ImageLimits(max_bytes=15_000_000, max_side=2048, max_count=500),
        ),
        Provider(
            "anthropic",
            dialect="anthropic",
            url="https://api.anthropic.com",
            url_variable="ANTHROPIC_BASE_URL",
            key_variables=("ANTHROPIC_API_KEY",),
            is_vendor=True,
            unsupported_options=("seed",),
            image_limits=ImageLimits(max_bytes=3_750_000, max_side=2000, max_count=100),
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
            image_limits=ImageLimits(max_bytes=7_000_000, max_side=3072, max_count=500),
        ),
        Provider(
            "ollama",
            dialect="ollama",
            url="http://127.0.0.1:11434",
            url_variable="OLLAMA_HOST",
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
            unsupported_options=("base_url", "api_key", "headers", "timeout", "extra_body", "seed"),
        ),
        Provider("instructor", unsupported_options=("headers",)),
    )
}
