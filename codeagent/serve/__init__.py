"""Agents over HTTP and WebSocket, and the sandbox over MCP. Each needs its own extra, so nothing loads until used."""

from typing import TYPE_CHECKING, Any

from codeagent.core.errors import needs_extra

if TYPE_CHECKING:
    from codeagent.serve.router import agent_router

__all__ = ["agent_router"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("serve", "Serving an agent"):
        from codeagent.serve.router import agent_router
    return agent_router
