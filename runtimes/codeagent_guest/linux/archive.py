"""A fork's copy of the working folder, from the fork until its first code runs. The confined worker makes it."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from codeagent_guest.forks import CHUNK_BYTES, walk

assert sys.platform == "linux"


class Entry(NamedTuple):
    name: str
    status: os.stat_result
    offset: int
    target: str  # Of a symbolic link.


class Archive:
    """The list of entries is in memory, and their data in one file that no code can open. Forks of a fork share it."""

    def __init__(self, folder: str, new_file: Callable[[], int]) -> None:
        self.descriptor: int | None = None
        self._entries: list[Entry] = []
        self._firsts: dict[int, Entry] = {}  # By inode: a file with several names is stored once.
        try:
            self._pack(folder, new_file)
        except BaseException:
            self.close()
            raise

    def name_of(self, status: os.stat_result) -> str | None:
        entry = self._firsts.get(status.st_ino)
        return entry.name if entry and entry.status.st_dev == status.st_dev else None

    def files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        for entry in self._entries:
            yield entry.name, self._chunks(entry) if stat.S_ISREG(entry.status.st_mode) else [os.fsencode(entry.target)]

    def unpack(self) -> None:
        """Into the current directory. File times cannot be set, but files are written in the order of theirs."""
        folders = [entry for entry in self._entries if stat.S_ISDIR(entry.status.st_mode)]
        others = [entry for entry in self._entries if not stat.S_ISDIR(entry.status.st_mode)]
        mask = os.umask(0)
        for entry in [*folders, *sorted(others, key=lambda entry: entry.status.st_mtime_ns)]:
            mode, first = entry.status.st_mode, self._firsts.get(entry.status.st_ino, entry)
            if stat.S_ISDIR(mode):
                os.mkdir(entry.name, stat.S_IMODE(mode))
            elif stat.S_ISLNK(mode):
                os.symlink(entry.target, entry.name)
            elif first is not entry:
                os.link(first.name, entry.name)
            else:
                with open(os.open(entry.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode)), "wb") as file:
                    file.writelines(self._chunks(entry))
        os.umask(mask)

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)

    def _pack(self, folder: str, new_file: Callable[[], int]) -> None:
        size = 0
        for name, status in walk(folder):
            path = os.path.join(folder, name)
            entry = Entry(name, status, size, os.readlink(path) if stat.S_ISLNK(status.st_mode) else "")
            if stat.S_ISREG(status.st_mode):
                first = self._firsts.setdefault(status.st_ino, entry)
                if first is entry and status.st_size:
                    self.descriptor = new_file() if self.descriptor is None else self.descriptor
                    _append(self.descriptor, path, status.st_size)
                    size += status.st_size
                entry = first if first is entry else first._replace(name=name)
            self._entries.append(entry)

    def _chunks(self, entry: Entry) -> Iterator[bytes]:
        for start in range(0, entry.status.st_size, CHUNK_BYTES):
            assert self.descriptor is not None
            yield os.pread(self.descriptor, min(CHUNK_BYTES, entry.status.st_size - start), entry.offset + start)


def _append(archive: int, path: str, size: int) -> None:
    with open(path, "rb", 0) as file:
        while size:
            if not (sent := os.sendfile(archive, file.fileno(), None, size)):
                raise OSError(f"{path} changed while it was being copied")
            size -= sent
