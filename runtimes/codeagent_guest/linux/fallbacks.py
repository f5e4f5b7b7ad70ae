"""Functions of `os` that would fail needlessly, or in silence, in a confined worker. None of this is a guard."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from codeagent_guest.libraries import when_imported

_NOT_STARTED = (-1, 127 << 8)


def install() -> None:
    os.system = _raising_if_not_started(os.system)
    os.rename, os.replace = _copying_across_folders(os.rename), _copying_across_folders(os.replace)
    when_imported("pip", _refuse_pip)


def _refuse_pip(_: Any) -> None:
    """It would retry the network for a while, and then return a status that nobody reads."""
    raise ImportError("pip cannot be used here", name="pip")


def _raising_if_not_started(run: Callable[[Any], int]) -> Callable[..., int]:
    def system(command: Any) -> int:
        if (status := run(command)) in _NOT_STARTED:
            raise PermissionError(errno.EPERM, "os.system() started nothing")
        return status

    return system


def _copying_across_folders(rename: Callable[..., None]) -> Callable[..., None]:
    """Before Linux 5.19, Landlock lets nothing be renamed into another folder."""

    @wraps(rename)
    def move(src: Any, dst: Any, **folders: Any) -> None:
        try:
            return rename(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(each is not None for each in folders.values()):
                raise
        return _move_by_copying(rename, os.path.abspath(os.fsdecode(src)), os.path.abspath(os.fsdecode(dst)))

    return move


def _move_by_copying(rename: Callable[..., None], source: str, target: str) -> None:
    """The target is replaced in one step, and a failure leaves both as they were."""
    import shutil

    def remove(path: str) -> None:
        if os.path.lexists(path):
            shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)

    aside, copy = (os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}") for path in (source, target))
    rename(source, aside)  # This fails, before anything is copied, if the source is read-only.
    with ExitStack() as undo:
        undo.callback(rename, aside, source)
        undo.callback(remove, copy)
        if os.path.islink(aside):
            os.symlink(os.readlink(aside), copy)
        elif os.path.isdir(aside):
            shutil.copytree(aside, copy, symlinks=True)
        else:
            shutil.copyfile(aside, copy)
        rename(copy, target)
        undo.pop_all()
    remove(aside)
