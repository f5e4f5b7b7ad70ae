"""Types to schemas and prompts; replies to values."""

from codeagent.typed.output import OutputType, output_type

__all__ = ["OutputType", "output_type"]
