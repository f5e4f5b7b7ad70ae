"""How types and symbols are put into words for a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codeagent.agents.tables.profile import TableProfile
    from codeagent.typed.output import OutputType

# The symbols that are being described together, whether in private, and their texts. Through this, an override of
# `describe_symbol` that adds to the usual text gets the one that fits the room.
_together: ContextVar[tuple[Mapping[str, Any], bool, Callable[[], dict[str, str]]]] = ContextVar("together")


class Describer:
    """Subclass it, and give it to an agent as `describer=`, to word things your own way."""

    def describe_type(self, output: OutputType[Any]) -> str:
        return output.describe()

    def describe_symbol(self, name: str, value: Any, *, private: bool) -> str:
        """With `private`, the text may hold names and types but no value."""
        from codeagent.agents.symbol_descriptions import describe_symbol

        symbols, in_private, texts = _together.get(({}, private, dict))
        if name in symbols and symbols[name] is value and in_private == private:
            return texts()[name]
        return describe_symbol(name, value, private=private)

    def describe_symbols(
        self,
        symbols: Mapping[str, Any],
        *,
        private: bool,
        room: int | None = None,
        kept: Mapping[str, TableProfile] | None = None,
        each: Callable[[str, Any], str] | None = None,
    ) -> list[str]:
        """A text for each symbol, in about `room` characters in all, with the likely keys between tables.

        `kept` holds the profiles of tables that never change. `each` is called in place of `describe_symbol`.
        """
        from codeagent.agents.symbol_descriptions import describe_symbols

        texts = cache(partial(describe_symbols, symbols, private=private, room=room, kept=kept or {}))
        describe = each or partial(self.describe_symbol, private=private)
        token = _together.set((symbols, private, texts))
        try:
            return [describe(name, value) for name, value in symbols.items()]
        finally:
            _together.reset(token)
