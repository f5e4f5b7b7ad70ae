"""The files and figures that a step made or changed."""

from __future__ import annotations

import gc
import io
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress

from codeagent_guest.descriptions import ResultTooLarge
from codeagent_guest.figures import changed_figures

SCRATCH = ".scratch"  # The code's home and temporary folder, inside its working folder.

_SAFE_OPEN = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Artifacts:
    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._files: dict[str, tuple[int, ...]] = {}
        self._figures_made = 0

    def collect(self) -> list[tuple[str, bytes]]:
        if any(self._listing()):
            _flush_open_files()
        found = self._changed_files()
        for image in changed_figures({os.path.join(self._folder, name) for name in self._files}):
            self._figures_made += 1
            while (name := f"figure-{self._figures_made}.png") in self._files:
                self._figures_made += 1
            found.append((name, image))
        return found

    def adopt(self, folder: str) -> None:
        """In a fork: `folder` holds copies of files that have been reported already."""
        has_moved, self._folder, figures_made = folder != self._folder, folder, self._figures_made
        self._files = dict(self._listing())
        if has_moved:  # A figure that was saved in the old folder would count as new.
            with suppress(Exception):
                self.collect()
            self._figures_made = figures_made

    def _changed_files(self) -> list[tuple[str, bytes]]:
        before, self._files = self._files, dict(self._listing())
        changed = sorted(name for name, stamp in self._files.items() if before.get(name) != stamp)
        if (size := sum(self._files[name][0] for name in changed)) > self._max_bytes:
            raise ResultTooLarge(
                f"The files written take {size:,} bytes, and at most {self._max_bytes:,} can leave the sandbox. "
                "Write less, or keep working files in tempfile.gettempdir()."
            )
        return [(name, self._read(name)) for name in changed]

    def _listing(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        prefixes = [""]
        for prefix in prefixes:
            for entry in list(os.scandir(os.path.join(self._folder, prefix))):
                if entry.is_dir(follow_symlinks=False) and entry.name not in (SCRATCH, "__pycache__"):
                    prefixes.append(f"{prefix}{entry.name}/")
                elif entry.is_file(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    yield (
                        prefix + entry.name,
                        (status.st_size, status.st_mtime_ns, status.st_ino, self._checksum(entry)),
                    )

    def _checksum(self, entry: os.DirEntry[str]) -> int:
        """File times tick too slowly to tell two quick steps apart, so small files are compared by content."""
        small = entry.stat(follow_symlinks=False).st_size < 2**20
        return zlib.crc32(self._read(entry.path)) if small else 0

    def _read(self, name: str) -> bytes:
        path = os.path.join(self._folder, name)
        with open(path, "rb", opener=lambda path, flags: os.open(path, flags | _SAFE_OPEN)) as file:
            return file.read()


def _flush_open_files() -> None:
    """Flush as Python does at exit, since a file that the code never closed would be cut short."""
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [each for each in gc.get_objects() if issubclass(type(each), writers)]:
        with suppress(OSError, ValueError):
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # A pipe could block.
                file.flush()
