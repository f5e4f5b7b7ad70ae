"""What a worker uses and leaves behind. The host imports this too."""

import os
from contextlib import suppress
from typing import NamedTuple

ENTRY_BYTES = 4096  # What even an empty file costs, so that the disk limit also bounds the number of files.


class ResourceUsage(NamedTuple):
    """What the kernel's resource limits do not cap, and so the host must watch."""

    threads: int
    disk_bytes: int
    cpu_seconds: float


def nest_of(folder: str) -> str:
    """The folder for a worker's forks. It has this name, and counts against the disk limit, until the first fork."""
    root, name = os.path.split(folder)
    return os.path.join(root, f"nest-{name}")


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
