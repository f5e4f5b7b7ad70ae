"""What a session needs from its platform in order to fork, and the answers of one that cannot."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator

CHUNK_BYTES = 2**20


class Unforkable(Exception):
    """A fork would not be a true, independent copy. The message says why, as a clause."""


class Forks:
    def fork(self, ticket: int, folder: str) -> bool:
        """True in the fork, and False in the parent."""
        raise Unforkable("its runtime has no confined processes")

    def settle(self) -> str | None:
        """In a fork that has no working folder yet: get one, fill it, and return its path."""
        return None

    def files(self, folder: str) -> Iterator[tuple[str, Iterable[bytes]]]:
        """The name and contents of everything in the working folder. A link's contents are its target."""
        for name, status in walk(folder):
            path = os.path.join(folder, name)
            if stat.S_ISREG(status.st_mode):
                yield name, _chunks(path)
            else:
                yield name, [os.fsencode(os.readlink(path))] if stat.S_ISLNK(status.st_mode) else []


def walk(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Every entry by its relative name, in a fixed order, with each folder before what it holds."""
    prefixes = [""]
    for prefix in prefixes:
        for name in sorted(os.listdir(os.path.join(folder, prefix))):
            yield prefix + name, (status := os.lstat(os.path.join(folder, prefix, name)))
            if stat.S_ISDIR(status.st_mode):
                prefixes.append(f"{prefix}{name}/")


def _chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb", 0) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
