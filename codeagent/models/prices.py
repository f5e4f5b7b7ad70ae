"""What a call costs, by the tables that ship with genai-prices."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from codeagent.core.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

_PRICED_FIELDS = ("service_tier", "speed")


def price(vendor: str, model: str, usage: Usage, extra_body: Mapping[str, Any], **image_tokens: Any) -> float | None:
    """US dollars, or None if the model is not in the tables or the server reported no usage."""
    calculation = _calculate(vendor, model, usage, extra_body, image_tokens) if usage.total_tokens else None
    return float(calculation.total_price) if calculation else None


@cache
def listed_context_window(vendor: str, model: str) -> int | None:
    calculation = _calculate(vendor, model, Usage(input_tokens=1), {}, {})
    return calculation.model.context_window if calculation else None


def _calculate(
    vendor: str, model: str, usage: Usage, extra_body: Mapping[str, Any], image_tokens: Mapping[str, Any]
) -> PriceCalculation | None:
    import genai_prices

    context: Any = {name: extra_body[name] for name in _PRICED_FIELDS if name in extra_body}
    try:
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cached_tokens or None,
            cache_write_tokens=usage.cache_write_tokens or None,
            output_reasoning_tokens=usage.reasoning_tokens or None,
            **image_tokens,
        )
        return genai_prices.calc_price(counts, model, provider_id=vendor, price_context=context)
    except (LookupError, ValueError):
        return None


@cache
def load_prices_meanwhile() -> None:
    """Load the tables on a thread while the first reply is awaited, since they take longer than all of start-up."""
    loader = threading.Thread(target=price, args=("openai", "", Usage(input_tokens=1), {}), name="codeagent-prices")
    loader.start()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=loader.join)  # A child would wait for ever on an import that is half done.
