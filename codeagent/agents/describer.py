"""How types and symbols are put into words for a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codeagent.typed.output import OutputType


class Describer:
    """Subclass it, and give it to an agent as `describer=`, to word things your own way."""

    def describe_type(self, output: OutputType[Any]) -> str:
        return output.describe()

    def describe_symbol(self, name: str, value: Any, *, private: bool) -> str:
        """With `private`, the text may hold names and types but no value."""
        from codeagent.agents.symbol_descriptions import describe_symbol

        return describe_symbol(name, value, private=private)
