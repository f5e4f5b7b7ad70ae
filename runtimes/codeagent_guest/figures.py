"""The charts that a step shows, leaves open or gives as its value, each once.

As in a notebook, showing a figure ends it, and so does the end of the step: pyplot's next call starts a new one. An
ended figure can still be changed through a variable, and then it comes again.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from codeagent_guest import advice
from codeagent_guest.fonts import add_fallback_fonts
from codeagent_guest.libraries import when_imported

_MOST_PARTS = 100  # How many items of each container are searched for charts.


@dataclass(eq=False)
class Chart:
    """One state of a figure. `data` is filled in when it is shown, and `name` when it leaves the sandbox."""

    suffix: str
    data: bytes = b""
    name: str = ""


class ChartNotShown(Exception):
    __module__ = "builtins"


_shown: dict[Chart, None] = {}  # The charts that this step has shown, in order.
_saved: dict[str, Chart] = {}  # By the real path of the file that shows it.
_saved_in_step: dict[str, None] = {}

_current: WeakKeyDictionary[Any, Chart] = WeakKeyDictionary()  # Up to date for as long as the figure is not `stale`.
_last_shown: WeakKeyDictionary[Any, Chart] = WeakKeyDictionary()
_ended: WeakSet[Any] = WeakSet()
_last_ended: list[Any] = []
_without_pyplot: dict[Any, None] = {}  # Made in this step, and not saved.
_plotted: list[Any] = []  # seaborn's plots and Altair's charts that this step has shown or saved.
_pages: dict[int, Chart] = {}  # plotly's charts, by the hash of their JSON.


def take_charts(values: tuple[Any, ...], files: Container[str]) -> list[Chart]:
    """End the step. `files` holds the real paths of the files that leave the sandbox, whose charts need not."""
    try:
        if "matplotlib" in sys.modules or "plotly" in sys.modules or "altair" in sys.modules:
            given = [figure for value in {id(each): each for each in values}.values() for figure in _figures_in(value)]
            _end([*_open_figures(), *_without_pyplot, *given], files)
    finally:
        _without_pyplot.clear()
        _plotted.clear()
    in_files = {chart for path, chart in _saved.items() if path in files}
    for path in _saved_in_step:
        if _saved[path] not in in_files:
            _show_temporary_file(path)
    charts = [chart for chart in _shown if chart not in in_files]
    for page in _pages.values():
        page.data = page.data if page in _shown else b""  # A page takes megabytes, so old ones are emptied.
    _shown.clear()
    _saved_in_step.clear()
    return charts


def move_saved_charts(old: str, new: str) -> None:
    """The folder `new` is a copy of `old`."""
    old, new = (os.path.join(os.path.realpath(folder), "") for folder in (old, new))
    for path in [path for path in _saved if path.startswith(old)]:
        _saved[new + path.removeprefix(old)] = _saved.pop(path)


def _show_temporary_file(path: str) -> None:
    """A chart saved to a temporary file would be lost with the sandbox."""
    with suppress(OSError):
        if (chart := _saved[path]) not in _shown and os.path.isfile(path):
            with open(path, "rb") as file:
                _shown[Chart(os.path.splitext(path)[1] or chart.suffix, file.read())] = None


def _note_saving(target: Any, chart: Chart) -> None:
    name = os.fspath(target) if isinstance(target, os.PathLike) else getattr(target, "name", target)
    if isinstance(name, str):
        _saved[path := os.path.realpath(name)] = chart
        _saved_in_step[path] = None


def _is(value: Any, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _is_plotted(plot: Any) -> bool:
    return any(plot is each for each in _plotted)


def _figures_in(value: Any, depth: int = 3) -> Iterator[Any]:
    """matplotlib's figures in a value. The charts of other libraries are shown on the way."""
    if _is(value, "matplotlib.artist", "Artist") or _is(value, "seaborn.axisgrid", "_BaseGrid"):
        if value.figure is not None:
            yield value.figure.figure  # The first may be a subfigure.
    elif _is(value, "seaborn.objects", "Plot"):
        if not _is_plotted(value):
            value.plot()  # This makes a figure without pyplot.
    elif _is(value, "plotly.basedatatypes", "BaseFigure"):
        value.show()
    elif _is(value, "altair", "TopLevelMixin"):
        _show_altair(value)
    elif depth:
        if _is(value, "numpy", "ndarray") or _is(value, "pandas", "Series"):
            value = list(islice(value, _MOST_PARTS)) if value.dtype == object and value.ndim else None
        if type(value) in (dict, list, tuple):
            for part in islice(value.values() if type(value) is dict else value, _MOST_PARTS):
                yield from _figures_in(part, depth - 1)


def _open_figures() -> list[Any]:
    """pyplot's figures, and the ended ones that have changed since."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    changed = [figure for figure in _ended if figure.stale or _current.get(figure) is None]
    return [*changed, *map(pyplot.figure, pyplot.get_fignums())] if pyplot else changed


def _end(figures: list[Any], files: Container[str] = ()) -> None:
    """Every figure is closed before any is drawn, since one that cannot be drawn would fail every later step too."""
    figures = list(dict.fromkeys(figures))
    for figure in figures:
        _without_pyplot.pop(figure, None)
        _ended.discard(figure)
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(figure)
    for figure in figures:
        chart = _chart_of(figure)
        if _has_content(figure):
            _last_ended[:] = [figure]
            if not any(each is chart and path in files for path, each in _saved.items()):
                _shown[_drawn(figure, chart)] = None
        figure.stale = False
        _ended.add(figure)


def _chart_of(figure: Any) -> Chart:
    if figure.stale or figure not in _current:
        _current[figure] = Chart(".png")
    return _current[figure]


def _drawn(figure: Any, chart: Chart) -> Chart:
    if not chart.data:
        figure.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
        chart.data = image.getvalue()
    if (before := _last_shown.get(figure)) and before.data == chart.data:  # Not every change can be seen.
        chart = before
    _current[figure] = _last_shown[figure] = chart
    return chart


def _has_content(figure: Any) -> bool:
    """Bare axes are what a stray `plt.title` or `plt.gca` leaves after `plt.show()`."""
    on_axes = (axes.has_data() or axes.texts or axes.tables or axes.artists or axes.child_axes for axes in figure.axes)
    own = figure.texts or figure.images or figure.patches or figure.lines or figure.artists or figure.legends
    return bool(own) or any(on_axes) or any(map(_has_content, figure.subfigs))


def _replace(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the decorated function in place of `owner.name`. It gets the original as its first argument."""
    original = getattr(owner, name)

    def install(function: Callable[..., Any]) -> None:
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return install


def _watch_figures(module: Any) -> None:
    @_replace(module.Figure, "__init__")
    def make(original: Any, figure: Any, *args: Any, **kwargs: Any) -> None:
        original(figure, *args, **kwargs)
        _without_pyplot[figure] = None

    @_replace(sys.modules["matplotlib.backend_bases"].FigureManagerBase, "__init__")
    def manage(original: Any, manager: Any, canvas: Any, *args: Any, **kwargs: Any) -> None:
        original(manager, canvas, *args, **kwargs)
        _without_pyplot.pop(canvas.figure, None)

    @_replace(module.Figure, "savefig")
    def savefig(original: Any, figure: Any, fname: Any, *args: Any, **kwargs: Any) -> None:
        chart, was_changed = _chart_of(figure), figure.stale
        original(figure, fname, *args, **kwargs)
        _current[figure], figure.stale = chart, False  # Saving changes settings, and changes them back.
        name = os.fspath(fname) if isinstance(fname, os.PathLike) else getattr(fname, "name", fname)
        if isinstance(name, str):
            if not (os.path.splitext(name)[1] or kwargs.get("format") or hasattr(fname, "write")):
                name += ".png"  # As matplotlib does.
            # A report shows only PNG, so no other kind of file takes the place of the figure.
            _note_saving(name, chart if name.lower().endswith(".png") else Chart(".png"))
        elif was_changed and figure in _ended:
            del _current[figure]  # The change has still to be shown.
        _without_pyplot.pop(figure, None)

    @_replace(module.Figure, "draw")
    def draw(original: Any, figure: Any, *args: Any, **kwargs: Any) -> Any:
        if figure.stale:  # Drawing resets it.
            _current.pop(figure, None)
        return original(figure, *args, **kwargs)

    @_replace(module.Figure, "show")
    def show(_: Any, figure: Any, *args: Any, **kwargs: Any) -> None:
        _end([figure])


def _watch_pyplot(pyplot: Any) -> None:
    @_replace(pyplot, "show")
    def show(*args: Any, **kwargs: Any) -> None:
        _end(_open_figures())

    @_replace(pyplot, "savefig")
    def savefig(original: Any, *args: Any, **kwargs: Any) -> Any:
        """After `plt.show()`, this would save a blank page."""
        is_blank = not (pyplot.get_fignums() and _has_content(pyplot.gcf()))
        return (_last_ended[0].savefig if is_blank and _last_ended else original)(*args, **kwargs)


def _watch_seaborn(module: Any) -> None:
    def note(original: Any, plot: Any, *args: Any, **kwargs: Any) -> Any:
        _plotted.append(plot)
        return original(plot, *args, **kwargs)

    for name in ("show", "save"):
        _replace(module.Plot, name)(note)


def _page_of(text: str) -> Chart:
    return _pages.setdefault(hash(text), Chart(".html"))


def _watch_plotly(module: Any) -> None:
    @_replace(module, "show")
    def show(_: Any, fig: Any, *args: Any, **kwargs: Any) -> None:
        chart = _page_of(module.to_json(fig))
        chart.data = module.to_html(fig, kwargs.get("config"), include_plotlyjs=True, div_id="chart").encode()
        _shown[chart] = None

    @_replace(module, "write_html")
    def write_html(original: Any, fig: Any, file: Any, *args: Any, **kwargs: Any) -> None:
        original(fig, file, *args, **kwargs | {"auto_open": False})
        _note_saving(file, _page_of(module.to_json(fig)))


def _show_altair(chart: Any) -> None:
    if not _is_plotted(chart):
        raise ChartNotShown(advice.ALTAIR)


def _watch_altair(module: Any) -> None:
    @_replace(module.TopLevelMixin, "save")
    def save(original: Any, chart: Any, fp: Any, *args: Any, **kwargs: Any) -> None:
        original(chart, fp, *args, **kwargs)
        _plotted.append(chart)
        _note_saving(fp, Chart(".html"))

    for name in ("show", "display"):
        _replace(module.TopLevelMixin, name)(lambda _, chart, *args, **kwargs: _show_altair(chart))


when_imported("matplotlib.figure", _watch_figures)
when_imported("matplotlib.pyplot", _watch_pyplot)
when_imported("matplotlib.font_manager", add_fallback_fonts)
when_imported("seaborn.objects", _watch_seaborn)
when_imported("plotly.io", _watch_plotly)
when_imported("altair", _watch_altair)
