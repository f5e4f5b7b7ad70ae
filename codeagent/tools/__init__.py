"""Functions that a model, or code in a sandbox, may call."""

from codeagent.core.run import RunContext
from codeagent.tools.tool import Tool, Toolset, as_tool, tool

__all__ = ["RunContext", "Tool", "Toolset", "as_tool", "tool"]
