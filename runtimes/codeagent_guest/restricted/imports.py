"""The code's `import`. It never gets a real module, only a view that holds the allowed names."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from codeagent_guest.restricted.vetted import VETTED, refusal


class View(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["_assign"](name, value)


class Imports:
    """`trusted` holds dotted names. Each allows every public name under it, unchecked."""

    def __init__(self, trusted: Iterable[str], substitutes: Mapping[str, Any]) -> None:
        self._trusted = frozenset(trusted)
        self._substitutes = substitutes
        self._views: dict[str, ModuleType] = {}
        self._importable = {parent for name in (*VETTED, *self._trusted) for parent in _lineage(name)}

    def __call__(self, name: str, _globals: Any = None, _locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if type(fromlist) is list:  # Only C code passes a list, as strptime does. It takes the module from sys.modules.
            importlib.import_module(name)
            return None
        if level or not self._may_import(name):
            allowed = ", ".join(sorted({*VETTED, *self._trusted} - {"__future__"}))
            raise ImportError(f"{'.' * level}{name} cannot be imported here. Use only these: {allowed}.", name=name)
        wanted = [each for each in fromlist or () if self._may_import(f"{name}.{each}")]
        __import__(name, fromlist=wanted)
        view = self._view(name if fromlist else name.partition(".")[0])
        for each in fromlist or ():
            # Python would go on to look for a real module, under the view's name, which the code can change.
            if each != "*" and not hasattr(view, each):
                raise ImportError(f"cannot import name {each!r} from {name!r}")
        return view

    def _may_import(self, name: str) -> bool:
        return name in self._importable or self._is_trusted(name)

    def _is_trusted(self, name: str) -> bool:
        return "._" not in name and not self._trusted.isdisjoint(_lineage(name))

    def _view(self, name: str) -> ModuleType:
        if name not in self._views:
            module = importlib.import_module(name)
            self._views[name] = view = View(name, module.__doc__)
            # These are set on the instance, since the code can reach the class and could pass it any module's name.
            vars(view).update(
                __getattr__=partial(self._member, name, module),
                __dir__=partial(self._names, name),
                _assign=partial(self._assign, name, module),
            )
        return self._views[name]

    def _names(self, name: str) -> list[str]:
        module = importlib.import_module(name)
        vetted = VETTED.get(name, "").split()
        if vetted == ["*"] or self._is_trusted(name):
            return [each for each in getattr(module, "__all__", dir(module)) if not each.startswith("_")]
        return [each for each in vetted if hasattr(module, each)]

    def _member(self, home: str, module: ModuleType, name: str) -> Any:
        if name == "__all__":
            return self._names(home)
        if name.startswith("_") and name != "__version__":
            raise AttributeError(f"module {home!r} has no attribute {name!r} here. Use its public names.")
        path, value = f"{home}.{name}", getattr(module, name)
        if isinstance(value, ModuleType):
            # A module that another one merely imports is allowed on its own account or not at all.
            known_as = path if path in VETTED else value.__name__
            if not self._may_import(known_as):
                raise refusal(f"{path} is the module {known_as}, which cannot be used here. Do without it.")
            value = self._view(known_as)
        elif not (self._is_trusted(path) or name == "__version__" or name in self._names(home)):
            allowed = self._names(home) or sorted(each for each in self._trusted if each.startswith(f"{home}."))
            raise refusal(f"{path} cannot be used here. Of {home}, use only: {', '.join(allowed)}.")
        value = self._substitutes.get(path, value)
        if home != "sys":  # Not cached for sys, whose streams change.
            vars(self._views[home])[name] = value
        return value

    def _assign(self, home: str, module: ModuleType, name: str, value: Any) -> None:
        path = f"{home}.{name}"
        if not (self._is_trusted(path) or path in ("sys.stdout", "sys.stderr")):
            raise refusal(f"{path} cannot be changed here. Keep the value in a variable of your own.")
        setattr(module, name, value)
        vars(self._views[home]).pop(name, None)


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]
