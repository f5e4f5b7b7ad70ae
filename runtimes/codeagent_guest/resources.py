"""What a worker uses and leaves behind. The host imports this too."""

import errno
import os
import time
from contextlib import suppress
from typing import NamedTuple

UNMEASURABLE = 2**63  # Over every limit.
ENTRY_BYTES = 4096  # What even an empty file costs.
_MAX_ENTRIES = 10_000


class ResourceUsage(NamedTuple):
    """What the kernel's resource limits do not cap, and so the host must watch."""

    threads: int
    disk_bytes: int
    cpu_seconds: float


def nest_of(folder: str) -> str:
    """The folder for a worker's forks. It has this name, and counts against the disk limit, until the first fork."""
    root, name = os.path.split(folder)
    return os.path.join(root, f"nest-{name}")


def listed_bytes(*roots: str) -> int:
    """The size of all that is in these folders, which may change meanwhile."""
    total, entries, folders = 0, 0, list(roots)
    for folder in folders:
        try:
            with os.scandir(folder) as listing:
                for entry in listing:
                    if (entries := entries + 1) > _MAX_ENTRIES:
                        return UNMEASURABLE
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    with suppress(FileNotFoundError):  # On Windows, `entry.stat` lags behind a file that is open.
                        total += max(os.lstat(entry.path).st_size, ENTRY_BYTES)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return UNMEASURABLE
    return total


def remove_once_free(folder: str, seconds: float) -> None:
    """A dying worker may still write to its folder or, on Windows, hold it."""
    deadline = time.monotonic() + seconds
    remove_folder(folder)
    while os.path.exists(folder) and time.monotonic() < deadline:
        time.sleep(0.02)
        remove_folder(folder)


def remove_folder(root: str) -> None:
    """Unlike `shutil.rmtree`, this copes with any depth: it moves each subfolder to the top before entering it."""
    folders = [root]
    with suppress(OSError):
        for folder in folders:
            for entry in list(os.scandir(folder)):
                if not entry.is_dir(follow_symlinks=False):
                    os.unlink(entry.path)
                elif folder is root:
                    folders.append(entry.path)
                else:
                    folders.append(os.path.join(root, os.urandom(8).hex()))
                    os.rename(entry.path, folders[-1])
            if folder is not root:
                os.rmdir(folder)
        os.rmdir(root)
