"""Tools from MCP servers."""

from codeagent.tools.mcp.server import McpServer

__all__ = ["McpServer"]
