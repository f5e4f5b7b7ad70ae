"""Open matplotlib figures as PNG, but for those that the code has saved as PNG itself and not changed since."""

from __future__ import annotations

import io
import os
import sys
import zlib
from collections.abc import Container, Iterator
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from codeagent_guest.libraries import when_imported

# Each PNG file, with the figure that it shows. It is up to date for as long as the figure is not `stale`.
_saved: WeakValueDictionary[str, Any] = WeakValueDictionary()
_checksums: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def changed_figures(files: Container[str]) -> Iterator[bytes]:
    """`files` holds the real paths of the files that leave the sandbox."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None or not pyplot.get_fignums():
        return
    current = pyplot.gcf()
    for figure in map(pyplot.figure, pyplot.get_fignums()):
        if any(path in files for path in _files_showing(figure)):
            _checksums.pop(figure, None)
            continue
        image = io.BytesIO()
        try:
            figure.savefig(image, format="png", bbox_inches="tight")
        except Exception:
            pyplot.close(figure)  # Left open, the figure would fail every later step too.
            raise
        if _checksums.get(figure) != (checksum := zlib.crc32(image.getvalue())):
            _checksums[figure] = checksum
            yield image.getvalue()
    pyplot.figure(current)


def _files_showing(figure: Any) -> list[str]:
    """The saved PNG files that show the figure as it is now. If it has changed, they are forgotten."""
    paths = [path for path, shown in _saved.items() if shown is figure]
    if not figure.stale:
        return paths
    for path in paths:
        del _saved[path]
    return []


def _png_path(target: Any) -> str | None:
    name = os.fspath(target) if isinstance(target, os.PathLike) else getattr(target, "name", target)
    if not isinstance(name, str):
        return None
    name = name if os.path.splitext(name)[1] else f"{name}.png"  # As matplotlib does.
    return os.path.realpath(name) if name.lower().endswith(".png") else None


def _watch_saving(module: Any) -> None:
    save, draw = module.Figure.savefig, module.Figure.draw

    @wraps(save)
    def savefig(figure: Any, fname: Any, *args: Any, **kwargs: Any) -> None:
        paths = _files_showing(figure)
        save(figure, fname, *args, **kwargs)
        _saved.update(dict.fromkeys(filter(None, [*paths, _png_path(fname)]), figure))
        figure.stale = False  # Saving changes settings, and changes them back.

    @wraps(draw)
    def draw_noting_changes(figure: Any, *args: Any, **kwargs: Any) -> Any:
        _files_showing(figure)  # Drawing resets `stale`.
        return draw(figure, *args, **kwargs)

    module.Figure.savefig, module.Figure.draw = savefig, draw_noting_changes


when_imported("matplotlib.figure", _watch_saving)
