"""The user's own Python, named as `module:name` or `file.py:name` and looked for in a folder first."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from hashlib import sha256
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from codeagent.core.errors import ConfigurationError

_lock = threading.RLock()
_modules_by_folder: dict[Path, dict[str, ModuleType]] = {}


def load_object(reference: str, folder: Path = Path()) -> Any:
    home, _, name = reference.rpartition(":")
    if not home or not name:
        raise ConfigurationError(f"{reference!r} is not an import path. Write module:name or file.py:name.")
    if home.endswith(".py"):
        if not (file := folder / home).is_file():
            raise ConfigurationError(f"Cannot load {reference}: there is no file {file}.")
        folder, home = file.parent, file.stem
    try:
        return reduce(getattr, name.split("."), _import(home, folder.resolve()))
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        raise ConfigurationError(f"Cannot load {reference} ({type(error).__name__}: {error}).") from error


def _import(module: str, folder: Path) -> ModuleType:
    with _lock:
        invalidate_caches()
        if _is_shadowed(module.partition(".")[0], folder):
            module = f"{_package_for(folder)}.{module}"
        with _searching(folder):
            return import_module(module)


def _is_shadowed(name: str, folder: Path) -> bool:
    """Whether `import name` would miss the folder's module and give another, such as `types` or an agent's `tools`."""
    own = PathFinder.find_spec(name, [str(folder)])
    other = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    if own is None or other is None:
        return False
    is_plain_folder = own.origin is None  # A folder without __init__.py loses to a real package, as in Python.
    return not _lies_in(other, folder) and not (is_plain_folder and other.origin)


def _package_for(folder: Path) -> str:
    spec = ModuleSpec(f"_codeagent_{sha256(bytes(folder)).hexdigest()[:12]}", None)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(spec.name, module_from_spec(spec))
    return spec.name


@contextmanager
def _searching(folder: Path) -> Iterator[None]:
    """Search this folder first, and hide other agents' modules, so that `import helpers` gives this folder's."""
    others = [each for home, modules in _modules_by_folder.items() if home != folder for each in modules.items()]
    hidden = {name: sys.modules.pop(name) for name, module in others if sys.modules.get(name) is module}
    own = _modules_by_folder.setdefault(folder, {})
    sys.modules.update(own)
    before, is_on_path = set(sys.modules), any(Path(entry).resolve() == folder for entry in sys.path)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        for name in () if is_on_path else sys.modules.keys() - before:
            if _lies_in(getattr(sys.modules.get(name.partition(".")[0]), "__spec__", None), folder):
                own[name] = sys.modules[name]
        sys.path.remove(str(folder))
        sys.modules.update(hidden)


def _lies_in(spec: ModuleSpec | None, folder: Path) -> bool:
    places = () if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    return any(Path(place).is_absolute() and Path(place).parent.resolve() == folder for place in places)
