"""Writing files so that none is overwritten unasked, or left half written."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from codeagent.core.errors import InputError, needs_extra
from codeagent.core.text import printable

WRITABLE = (".csv", ".tsv", ".parquet", ".xlsx", ".json", ".jsonl")
_WINDOWS_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[\d¹²³]) *(\.|$)", re.IGNORECASE)


def check_destination(path: str | Path) -> Path:
    """Raise what `write_table` would about this path, so that a caller can fail before any costly work."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in WRITABLE:
        raise InputError(f"Cannot tell which format {path} should have. End its name in {', '.join(WRITABLE)}.")
    return check_free(path)


def check_free(path: str | Path) -> Path:
    if os.path.lexists(path := Path(path).expanduser()):
        raise _exists(path)
    return path


def write_file(path: str | Path, data: bytes, *, overwrite: bool = False) -> Path:
    path = Path(path).expanduser()
    return _write_atomically(data, path.parent, [path.name], overwrite=overwrite)


def write_table(value: Any, path: str | Path) -> Path:
    """Write a DataFrame, Series, list, dict or scalar to a new file, in the format that its suffix names.

    In a workbook, a dict of DataFrames becomes one sheet for each.
    """
    path = check_destination(path)
    with needs_extra("data", "Writing a table"):
        from codeagent.data.encoders import encode

        try:
            data = encode(value, path.suffix.lower())
        except (ValueError, RecursionError) as error:
            raise InputError(f"Cannot write this {type(value).__name__} to {path}: {error}") from error
    return write_file(path, data)


def save_new(folder: str | Path, name: str, data: bytes) -> Path:
    """Save `data` within `folder` as `name`, or as `name-2` and so on if that is taken. `name` is not trusted."""
    folder = Path(folder)
    parts = [_ordinary_name(part) for part in re.split(r"[/\\]", name)]
    target = folder.joinpath(*parts)
    named = parts[0] != "" and not Path(name).is_absolute() and parts[-1] not in ("", ".") and ".." not in parts
    if not named or not Path(os.path.realpath(target.parent)).is_relative_to(os.path.realpath(folder)):
        raise InputError(f"{name!r} is not the name of a file within {folder}.")
    numbered = (f"{target.stem}-{number}{target.suffix}" for number in count(2))
    return _write_atomically(data, target.parent, chain([target.name], numbered))


def _ordinary_name(name: str) -> str:
    """On Windows, a colon would name a drive or a hidden stream, and a last dot or space would be dropped."""
    name = re.sub(r"[\\\t\n]", "_", printable(name))
    if sys.platform == "win32" and name not in (".", ".."):
        name = re.sub(r'[<>:"|?*]|[. ]$', "_", f"_{name}" if _WINDOWS_DEVICE.match(name) else name)
    return name


def _write_atomically(data: bytes, folder: Path, names: Iterable[str], *, overwrite: bool = False) -> Path:
    """Write under a hidden name, claim the first free one of `names`, and move the whole file there."""
    draft, path = folder / f".{os.urandom(8).hex()}.part", folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            for name in names:
                path = folder / name
                with suppress(FileExistsError):
                    if not overwrite:
                        path.touch(exist_ok=False)
                    return draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {path} ({error.strerror}).") from error
    raise _exists(path)


def _exists(path: Path) -> InputError:
    return InputError(f"{path} exists, and is never overwritten. Choose another name, or delete it first.")
