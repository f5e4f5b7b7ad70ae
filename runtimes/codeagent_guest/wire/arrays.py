"""NumPy values in both directions. An array travels as its raw bytes."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from types import NoneType
from typing import Any

import numpy as np

from codeagent_guest.wire.scalars import BUILDERS as SCALAR_BUILDERS
from codeagent_guest.wire.scalars import MAX_DIGITS
from codeagent_guest.wire.types import Builder, Malformed, Tagged

# No objects, whose bytes would be pointers, and no items of size zero.
_RAW_DTYPE = re.compile(r"[<>|]([biufcSU][1-9]\d{0,8}|[mM]8(\[([1-9]\d{0,3})?[a-zA-Z]{1,2}\])?)")

# A database gives long columns of Decimals, which are ten times faster as one text than with a tag each.
_DECIMALS = frozenset({Decimal, NoneType})
_MANY = 1000


def describe(value: Any) -> Tagged | None:
    if value is np.ma.masked:
        return "as", None
    if isinstance(value, np.ma.MaskedArray):
        return "np.masked", np.asarray(value.data), np.ma.getmaskarray(value)
    if isinstance(value, np.ndarray):
        return _describe_array(np.asarray(value))
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _describe_time(value)
    if isinstance(value, np.inexact):
        return "as", float(value) if isinstance(value, np.floating) else complex(value)
    if isinstance(value, np.generic):
        return "as", value.item()
    return ("as", str(value)) if isinstance(value, np.dtype) else None


def _describe_time(value: Any) -> Tagged:
    """As Python's own type, where that holds it exactly."""
    item = value.item()
    if isinstance(item, int) and np.datetime_data(value.dtype)[0] == "ns" and item % 1000 == 0:
        item = value.astype(f"{value.dtype.kind}8[us]").item()
    return ("np.scalar", np.asarray(value)) if item is None or isinstance(item, int) else ("as", item)


def _describe_array(array: Any) -> Tagged:
    if array.dtype.names:
        return "np.fields", {name: array[name] for name in array.dtype.names}, list(array.shape)
    flat = np.ascontiguousarray(array).reshape(-1)
    if _RAW_DTYPE.fullmatch(array.dtype.str):
        return "np.array", array.dtype.str, list(array.shape), flat.view(np.uint8).data
    items = flat.tolist()
    if len(items) >= _MANY and array.ndim == 1 and _DECIMALS.issuperset(map(type, items)):
        return "np.decimals", " ".join(map(str, items)).encode()
    return "np.objects", list(array.shape), items


def _array(dtype: str, shape: list[int], data: bytearray) -> Any:
    if not _RAW_DTYPE.fullmatch(dtype):
        raise Malformed(f"arrays of type {dtype[:40]!r} are not data")
    array = np.frombuffer(data, dtype).reshape(shape)
    if array.dtype.kind == "U" and np.frombuffer(data, dtype[0] + "u4").max(initial=0) > 0x10FFFF:
        raise Malformed("an array of text holds a code that is no character")
    return array.view(np.uint8) != 0 if array.dtype.kind == "b" and array.ndim else array


def _objects(shape: list[int], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _decimals(text: bytes) -> Any:
    words = text.decode("ascii").split(" ")
    is_short = b"e" not in text.replace(b"None", b"").lower() and max(map(len, words)) <= MAX_DIGITS
    read = Decimal if is_short else SCALAR_BUILDERS["decimal"].build  # That one refuses a huge number.
    return np.fromiter((None if word == "None" else read(word) for word in words), object, len(words))


def _fields(fields: dict[str, Any], shape: list[int]) -> Any:
    if not fields or any(
        type(part) is not np.ndarray or list(part.shape[: len(shape)]) != shape for part in fields.values()
    ):
        raise Malformed("the fields of an array differ in shape")
    array = np.empty(shape, [(name, part.dtype, part.shape[len(shape) :]) for name, part in fields.items()])
    for name, part in fields.items():
        array[name] = part
    return array


def _masked(data: Any, mask: Any) -> Any:
    if data.shape != mask.shape:
        raise Malformed("a mask differs in shape from its array")
    return np.ma.MaskedArray(data, mask)


def _shape_weight(shape: list[Any]) -> int:
    """An array of shape (10**9, 0) has no bytes, but a billion rows for whoever lists it."""
    if len(shape) > 32 or not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise Malformed("an array has an impossible shape")
    return 8 + (math.prod(filter(None, shape)) if 0 in shape else 0)


BUILDERS = {
    "np.array": Builder(_array, (str, list, bytearray), lambda _, shape, __: _shape_weight(shape)),
    "np.objects": Builder(_objects, (list, list), lambda shape, _: _shape_weight(shape)),
    "np.decimals": Builder(_decimals, (bytes,), lambda text: 8 + 4 * text.count(b" ")),
    "np.fields": Builder(
        _fields, (dict, list), lambda fields, shape: _shape_weight(shape) + sum(p.nbytes for p in fields.values()) // 64
    ),
    "np.masked": Builder(_masked, (np.ndarray, np.ndarray), lambda *_: 50),
    "np.scalar": Builder(lambda array: array.reshape(())[()], (np.ndarray,)),
}
