"""Typed LLM agents, and a fast kernel sandbox for the code they write."""

from importlib import import_module
from typing import Any

# Names load at first use, so that a program pays only for the parts it needs.
_HOMES = {
    "agents.base": ["BaseAgent"],
    "agents.chat": ["ChatAgent"],
    "agents.code.agent": ["CodeAgent"],
    "agents.code.program": ["Program"],
    "agents.code.request": ["CodeRequest"],
    "agents.code.result": ["CodeFailed", "CodeResult", "CodeStatus"],
    "agents.describer": ["Describer"],
    "agents.images.generation": ["ImageGenerationAgent"],
    "agents.images.input": ["ImageAndText"],
    "agents.images.parsed": ["ParsedImageAgent"],
    "agents.images.processing": ["ImageProcessingAgent"],
    "agents.images.response": ["ImageResponse"],
    "agents.parsed": ["ParsedAgent", "ParsedResponse"],
    "agents.proxy.agent": ["ProxyAgent"],
    "core.errors": [
        "AgentError",
        "ConfigurationError",
        "ErrorCode",
        "InputError",
        "LimitExceeded",
        "ModelError",
        "NoAnswer",
        "ParseError",
        "ReplyCutOff",
        "ReplyRefused",
        "SandboxError",
        "ToolError",
    ],
    "core.limits": ["Limits"],
    "core.messages": ["Message"],
    "core.model": ["Model"],
    "core.response": ["Response"],
    "core.run": ["RunContext"],
    "core.usage": ["Usage"],
    "models": ["get_model"],
    "models.images": ["ImageModel", "get_image_model"],
    "tools": ["Tool", "tool"],
    "typed": ["parse"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'codeagent' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"codeagent.{_HOME_OF[name]}"), name)
    return value
