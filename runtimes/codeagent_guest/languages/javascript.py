"""JavaScript, run by QuickJS. It has no way to files, the network or programs, even without the kernel's walls."""

from __future__ import annotations

import json
import math
import os
import random
import re
import sys
import time as clock
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import _quickjs

from codeagent_guest.advice import CATEGORY_AS_TEXT, LARGE_INTEGER, NULL_AS_NUMBER, SORTED_AS_TEXT
from codeagent_guest.descriptions import CodeError, ResultTooLarge, step_filename
from codeagent_guest.languages.engine import Engine, is_table, ordered_labels, simplified, tidied
from codeagent_guest.languages.rewriting import rewritten
from codeagent_guest.symbols import CallHost, read_value
from codeagent_guest.wire.types import PULL, UNUSABLE, Handle, PartialRecord

_PRELUDE = Path(__file__).with_name("prelude.js").read_text("utf-8")
_FRAME = re.compile(r"(<step \d+>):(\d+)")
_STACK_BYTES = 2**22
_ARRAYS = frozenset({"DataFrame", "Series", "ndarray", "MaskedArray"})
_SHORT_BITS = {"float16": 16, "halffloat[pyarrow]": 16, "float32": 32, "float[pyarrow]": 32}


class Interpreter(Engine):
    def __init__(self, call_host: CallHost) -> None:
        super().__init__(call_host)
        self.use_zone("UTC")  # In the machine's zone, `new Date("2025-03-01").getMonth()` could be February.
        self._sources: dict[str, list[str]] = {}
        self._context = _quickjs.Context()
        self._context.set_max_stack_size(_STACK_BYTES)
        self._context.add_callable("$python", self._serve)
        advice = LARGE_INTEGER, NULL_AS_NUMBER, CATEGORY_AS_TEXT, SORTED_AS_TEXT
        self._do = self._context.eval(_PRELUDE)(self._context.get("$python"), *advice)

    def define(self, name: str, value: Any) -> None:
        try:
            self._context.compile(f"let {name}")
            self._do("define", name, json.dumps(_tagged(value)))
        except _quickjs.JSException as error:
            raise MemoryError if "out of memory" in str(error) else ValueError("its name is reserved") from None

    def offer(self, function: str, result_type: str) -> None:
        self._do("offer", function)

    def use_zone(self, zone: str) -> None:
        # POSIX counts an offset westwards.
        os.environ["TZ"] = zone.translate(str.maketrans("+-", "-+")) if zone.startswith("UTC") else _zone_file(zone)
        if sys.platform != "win32":
            clock.tzset()

    def variables(self) -> dict[str, Any]:
        return dict(json.loads(self._do("variables")))

    def step(self, code: str, variable: str | None, wants_preview: bool) -> tuple[Any, bool, str]:
        self._sources[filename := step_filename(len(self._sources) + 1)] = code.split("\n")
        code = re.sub(r"\A#!", "//", code)
        try:
            # The code as it was written comes first, so that a syntax error is about that.
            self._context.compile(f"(async () => {{{code}\n}})", filename)
            if (script := rewritten(code)) is None:
                raise CodeError("SyntaxError", "The code uses syntax that cannot be run here. Write it more plainly.")
            self._do("begin")
            started = self._context.eval_bytecode(self._context.compile(script, filename))
            self._do("follow", started, variable is not None, wants_preview)
            while self._context.execute_pending_job():
                pass
            outcome = json.loads(self._do("outcome"), object_hook=_untagged)
        except _quickjs.JSException as error:
            kind, _, message = str(error).partition("\n")[0].partition(": ")
            outcome = {"failed": [kind, message, str(error)]}
        if outcome is None:
            raise CodeError("Error", "The code waits for a promise that nothing will settle.")
        if "failed" in outcome:
            raise self._error(filename, *outcome["failed"])
        value, is_answer, text = outcome["done"]
        return value, is_answer, text

    def _error(self, filename: str, kind: str, message: str, stack: str) -> Exception:
        if kind == "null" or (kind, message) == ("InternalError", "out of memory"):
            return MemoryError()
        if kind == ResultTooLarge.__name__:
            return ResultTooLarge(message)
        places = [(name, int(line)) for name, line in _FRAME.findall(stack) if name in self._sources]
        frames = [(name, line) for name, line in places if 0 < line <= len(self._sources[name])]  # Not the wrapper's.
        shown = [(name, line, self._sources[name][line - 1]) for name, line in dict.fromkeys(frames)]
        kind = "Error" if kind == UNUSABLE else kind  # The host would pass that one's words on, even in private.
        return CodeError(kind, message, shown, next((line for name, line in frames if name == filename), None))

    def _serve(self, request: str) -> str:
        """An exception cannot pass through QuickJS, so it goes as data."""
        try:
            value: Any = None
            match json.loads(request, object_hook=_untagged):
                case ["print", text, is_error]:
                    (sys.stderr if is_error else sys.stdout).write(text)
                case ["random"]:
                    value = random.random()
                case ["call", name, arguments]:
                    value = self.call_host(name, tuple(arguments), {})
                case ["pull", key, position]:
                    item = self.call_host(PULL, (key, position), {})
                    value = [] if item is None else [read_value(item)]
            return json.dumps([_tagged(value)])
        except Exception as error:
            return json.dumps([None, type(error).__name__, str(error)])


def _tagged(value: Any) -> Any:
    if value is None or type(value) in (str, bool):
        return value
    if type(value).__name__ in _ARRAYS and (numbers := _short_floats(value)):
        return {"$": ["short", numbers, _tagged_data(value)]}
    return _tagged_data(value)


def _short_floats(value: Any) -> list[tuple[float, int]]:
    """The 16-bit and 32-bit fractions in a table or an array, with their bits. To JavaScript, all have 64."""
    columns = [value.ravel()] if hasattr(value, "flat") else map((table := tidied(value)).__getitem__, table.columns)
    found: dict[float, int] = {}
    for column in columns:
        if bits := _SHORT_BITS.get(str(getattr(column.dtype, "categories", column).dtype).lower()):
            cells = column.tolist() if hasattr(column, "tolist") else column.to_list()
            found |= {cell: bits for cell in cells if type(cell) is float and cell % 1 > 0}
    return list(found.items())


def _tagged_data(value: Any) -> Any:
    if is_table(value) and (rows := simplified(value)):
        return {"$": ["table", list(rows[0]), _tagged(rows), list(ordered_labels(value).values())]}
    match value := value if type(value) in (int, float, list, dict) else simplified(value):
        case None | str() | bool():
            return value
        case int():
            return value if abs(value) < 2**53 else {"$": ["int", str(value)]}
        case float() if math.isnan(value):
            return None
        case float():
            return value if math.isfinite(value) else {"$": ["float", json.dumps(value)]}
        case Decimal() if value.is_finite() and value == int(value):
            return _tagged(int(value))
        case Decimal() if value.is_nan() or Decimal(repr(float(value))) == value:
            return _tagged(float(value))
        case list():
            return [_tagged(each) for each in value]
        case dict() if not all(type(key) is str for key in value):
            return {"$": ["map", _tagged(list(value.items()))]}
        case dict() if "$" in value or (isinstance(value, PartialRecord) and value.withheld):
            return {"$": ["object", _tagged(list(value.items())), list(getattr(value, "withheld", ()))]}
        case dict():
            return {key: _tagged(each) for key, each in value.items()}
        case set() | frozenset():
            return {"$": ["set", _tagged(list(value))]}
        case bytes() | bytearray():
            return {"$": ["bytes", list(value)]}
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value / timedelta(milliseconds=1)
        case UUID():
            return str(value)
        case Handle():
            return {"$": ["iterator", value.key]}
        case Path():
            raise TypeError("JavaScript cannot open files")
    raise TypeError(f"JavaScript has no exact form for this {type(value).__name__}")


def _untagged(value: dict[str, Any]) -> Any:
    match value.get("$"):
        case ["int", digits]:
            return int(digits, 16)
        case ["float", text]:
            return float(text)
        case ["date", text]:
            return datetime.fromisoformat(text)
        case ["bytes", items]:
            return bytes(items)
        case ["map", pairs]:
            mapping = {tuple(key) if type(key) is list else key: each for key, each in pairs if type(key) is not dict}
            if len(mapping) < len(pairs):
                raise CodeError("TypeError", "A Map can leave the sandbox only with distinct texts or numbers as keys.")
            return mapping
        case ["object", pairs, withheld]:
            return PartialRecord.of(dict(pairs), tuple(withheld)) if withheld else dict(pairs)
        case ["opaque", kind, text]:
            return type(kind, (), {"__repr__": lambda _: text})()
    return value


def _zone_file(zone: str) -> str:
    """Given a name, the C library looks in a folder that may be out of reach, and then silently uses UTC."""
    import zoneinfo
    from importlib.util import find_spec

    package = find_spec("tzdata")
    bundled = [os.path.join(os.path.dirname(package.origin), "zoneinfo")] if package and package.origin else []
    for folder in (*zoneinfo.TZPATH, *bundled):
        with suppress(OSError), open(path := os.path.join(folder, zone), "rb"):
            return f":{path}"
    raise ValueError("JavaScript does not know its time zone")
