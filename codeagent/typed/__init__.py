"""Types to schemas and prompts; replies to values."""

from codeagent.typed.output import OutputType, output_type
from codeagent.typed.parser import Parsed, parse, parse_with_repairs

__all__ = ["OutputType", "Parsed", "output_type", "parse", "parse_with_repairs"]
