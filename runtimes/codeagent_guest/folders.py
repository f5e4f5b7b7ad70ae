"""Removing a folder that hostile code has filled."""

import os
from contextlib import suppress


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
