"""The folders of a sandbox and its forks, as the supervisor keeps them.

Landlock rules are inherited and can only be narrowed. So each worker may write to a second folder, its nest, in which
its forks get theirs. Code can rearrange all of this at any moment, so it is reached by descriptor, never by path.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from codeagent_guest.resources import remove_folder

assert sys.platform == "linux"

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def unique_name() -> str:
    return f"f{os.urandom(6).hex()}"


class Folder:
    """A working folder or a nest. It lasts while a process uses it or a folder inside it."""

    def __init__(self, root: str, name: str, parent: Folder | None = None) -> None:
        self.path: str = os.path.join(parent.path if parent else root, name)
        self._root = root
        self._name = name
        self._parent = parent
        self._descriptor: int = (
            os.open(name, _DIRECTORY, dir_fd=parent._descriptor) if parent else os.open(self.path, _DIRECTORY)
        )
        self._inode = os.fstat(self._descriptor).st_ino
        self._children: dict[str, Folder] = {}
        self.users = 0

    def new_child(self) -> Folder:
        os.mkdir(name := unique_name(), dir_fd=self._descriptor)
        self._children[name] = child = Folder(self._root, name, self)
        self.users += 1
        return child

    def open(self) -> int:
        return os.open(".", _DIRECTORY, dir_fd=self._descriptor)

    def clear(self) -> None:
        """Remove whatever the supervisor did not put here."""
        with suppress(OSError), os.scandir(self._descriptor) as entries:
            self._discard([entry.name for entry in entries if not self._is_child(entry)])

    def leave(self) -> list[Folder]:
        """Count one user less. Returns the folders that are removed because of it."""
        self.users -= 1
        if self.users:
            return []
        os.close(self._descriptor)
        if self._parent is None:
            remove_folder(self.path)
            return [self]
        del self._parent._children[self._name]
        self._parent._discard([self._name])
        return [self, *self._parent.leave()]

    def _is_child(self, entry: os.DirEntry[str]) -> bool:
        with suppress(KeyError, OSError):
            return self._children[entry.name]._inode == entry.stat(follow_symlinks=False).st_ino
        return False

    def _discard(self, names: list[str]) -> None:
        """Each entry is first moved out of all code's reach, so that no link can be swapped in under the removal."""
        for name in names:
            with suppress(OSError):
                os.rename(name, trash := os.path.join(self._root, unique_name()), src_dir_fd=self._descriptor)
                try:
                    os.unlink(trash)
                except IsADirectoryError:
                    remove_folder(trash)
