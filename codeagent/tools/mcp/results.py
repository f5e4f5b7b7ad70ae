"""What an MCP tool returns: as text for a model, or as data for code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from codeagent.core.errors import ToolError

if TYPE_CHECKING:
    from mcp import types


def value_of(result: types.CallToolResult, tool: types.Tool, *, as_text: bool) -> Any:
    text = "\n".join(map(_text_of, result.content))
    if result.is_error:
        raise ToolError(text or f"{tool.name} failed.")
    data = result.structured_content
    if data is None:
        return text
    if _is_wrapper(tool.output_schema):
        return data["result"]
    return text if as_text and text else data


def description_of(tool: types.Tool) -> str:
    """Code has to know the keys of a result before it can read them."""
    description = (tool.description or tool.title or "").strip()
    keys = None if _is_wrapper(tool.output_schema) else (tool.output_schema or {}).get("properties")
    return f"{description}\nReturns an object with: {', '.join(keys)}.".strip() if keys else description


def _is_wrapper(schema: dict[str, Any] | None) -> bool:
    """Python servers send a value that is no object as {"result": value}, under a made-up title or none."""
    if not schema or schema.get("required") != ["result"] or len(schema.get("properties", ())) != 1:
        return False
    return "x-fastmcp-wrap-result" in schema or str(schema.get("title", "Output")).endswith("Output")


def _text_of(block: types.ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource":
        return getattr(block.resource, "text", f"[a file that cannot be shown: {block.resource.uri}]")
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri})"
    return f"[{block.mime_type} content that cannot be shown]"
