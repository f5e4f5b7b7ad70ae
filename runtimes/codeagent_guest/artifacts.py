"""The files and figures that a step made or changed."""

from __future__ import annotations

import errno
import gc
import io
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from codeagent_guest.descriptions import ResultTooLarge
from codeagent_guest.figures import move_saved_charts, take_charts

SCRATCH = ".scratch"  # The code's home and temporary folder, inside its working folder.

_DUCKDB_SPILL = "duckdb_temp_"
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
_NEARLY_NO_ROOM = 2**14
_SAFE_OPEN = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Artifacts:
    def __init__(self, folder: str, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._files: dict[str, tuple[int, ...]] = {}
        self._figures_made = 0

    def collect(self, *values: Any) -> list[tuple[str, bytes]]:
        """Charts among the `values` count as shown. If this raises, a second call gives what is still whole."""
        before, unflushed = self._files, _flush_open_files() if any(self._listing()) else None
        files = dict(self._listing())
        charts = take_charts(values, {os.path.realpath(os.path.join(self._folder, name)) for name in files})
        self._files = files
        if unflushed:
            raise unflushed
        found = self._changed_files(before)
        for chart in charts:
            while not chart.name or chart.name in files:
                self._figures_made += 1
                chart.name = f"figure-{self._figures_made}{chart.suffix}"
            found.append((chart.name, chart.data))
        return found

    def adopt(self, folder: str) -> None:
        """In a fork: `folder` holds copies of files that have been reported already."""
        move_saved_charts(self._folder, folder)
        self._folder = folder
        self._files = dict(self._listing())

    def _changed_files(self, before: dict[str, tuple[int, ...]]) -> list[tuple[str, bytes]]:
        changed = sorted(name for name, stamp in self._files.items() if before.get(name) != stamp)
        if changed:
            _require_room(self._folder, {name: self._files[name][0] for name in changed})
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
                elif entry.is_file(follow_symlinks=False) and not entry.name.startswith(_DUCKDB_SPILL):
                    yield prefix + entry.name, self._stamp(entry.path)

    def _stamp(self, path: str) -> tuple[int, ...]:
        """File times tick too slowly to tell two quick steps apart, so small files are compared by content."""
        status = os.lstat(path)  # On Windows, what the folder's listing says lags behind a file that is open.
        checksum = zlib.crc32(self._read(path)) if status.st_size < 2**20 else 0
        return status.st_size, status.st_mtime_ns, status.st_ino, checksum

    def _read(self, name: str) -> bytes:
        path = os.path.join(self._folder, name)
        with open(path, "rb", opener=lambda path, flags: os.open(path, flags | _SAFE_OPEN)) as file:
            return file.read()


def _require_room(folder: str, sizes: dict[str, int]) -> None:
    """Python closes a file that the code has dropped, and says nothing if its last bytes do not fit."""
    if sys.platform != "win32":
        import resource

        most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if name := next((name for name, size in sizes.items() if size == most), None):
            raise OSError(errno.EFBIG, "The file has reached the limit on size, and may be cut short", name)
        disk = os.statvfs(folder)
        if disk.f_blocks and (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize < _NEARLY_NO_ROOM:
            raise OSError(errno.ENOSPC, f"The disk is full, so these may be cut short: {', '.join(sizes)}")


def _flush_open_files() -> OSError | None:
    """Flush as Python does at exit, since a file that the code never closed would be cut short. Gives any failure."""
    failure = None
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [each for each in gc.get_objects() if issubclass(type(each), writers)]:
        try:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # A pipe could block.
                file.flush()
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                failure = OSError(error.errno, f"The file could not be written in full ({error.strerror})", file.name)
                with suppress(OSError):
                    file.close()  # Left open, it would fail every later step too.
    return failure
