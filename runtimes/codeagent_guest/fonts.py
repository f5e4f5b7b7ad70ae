"""Makes matplotlib take the characters that its own font lacks from the fonts that are installed."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import Any

_SAMPLES = "汉漢あ한กक"  # Simplified and traditional Chinese, Japanese, Korean, Thai and Devanagari.


def add_fallback_fonts(font_manager: Any) -> None:
    """`rcParams["font.family"]` could list them, but every style and seaborn theme sets that anew."""
    find = getattr(font_manager.FontManager, "_find_fonts_by_props", None)

    def find_with_fallbacks(manager: Any, prop: Any, fontext: str = "ttf", *args: Any, **kwargs: Any) -> Any:
        assert find
        found = find(manager, prop, fontext, *args, **kwargs)
        return [*found, *(path for path in _fallbacks(manager) if path not in found)] if fontext == "ttf" else found

    if find:
        font_manager.FontManager._find_fonts_by_props = find_with_fallbacks


@cache
def _fallbacks(manager: Any) -> list[str]:
    import matplotlib
    from matplotlib.ft2font import FT2Font

    def plainest_first(font: Any) -> tuple[Any, ...]:
        is_regular = font.style == "normal" and font.weight in (400, "normal", "regular")
        return not is_regular, "Serif" in font.name or "Mono" in font.name, font.fname

    # One of matplotlib's own has a box for every character.
    installed = [font for font in manager.ttflist if not font.fname.startswith(matplotlib.get_data_path())]
    paths, missing = [], set(map(ord, _SAMPLES))
    for path in dict.fromkeys(font.fname for font in sorted(installed, key=plainest_first)):
        with suppress(OSError, RuntimeError):
            if missing and (covered := set(filter(FT2Font(path).get_char_index, missing))):
                paths.append(path)
                missing -= covered
    return paths
