"""`Path` symbols as messages that copy them into a container."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from codeagent.core.errors import ConfigurationError
from codeagent.sandbox.limits import ENTRY_BYTES, MB
from codeagent_guest.container.messages import CHUNK, Message


class Copy(NamedTuple):
    kind: Message
    inside: str
    source: Path
    size: int = 0

    def payloads(self) -> Iterator[bytes]:
        start = os.fsencode(self.inside) + b"\0"
        if self.kind is not Message.FILE:
            yield start + (os.fsencode(self.source.as_posix()) if self.kind is Message.LINK else b"")
            return
        try:
            with self.source.open("rb") as file:
                # A file that grows meanwhile is cut at the size that was held against the limit.
                for offset in range(0, self.size or 1, CHUNK):
                    yield start + file.read(min(CHUNK, self.size - offset))
        except OSError as error:
            raise _unreadable(error) from error


def list_copies(paths: Mapping[str, Path], disk_mb: int) -> list[Copy]:
    """`paths` maps each place in the container to the file or folder that goes there."""
    copies, total = [], 0
    try:
        for inside, path in paths.items():
            for copy in _walk(inside, path.resolve()):
                if (total := total + max(copy.size, ENTRY_BYTES)) > disk_mb * MB:
                    raise ConfigurationError(
                        f"Shared paths are copied into the container, and with {path} they take more than "
                        f"{disk_mb:,} MB. Share less, or raise SandboxLimits(disk_mb=...)."
                    )
                copies.append(copy)
    except OSError as error:
        raise _unreadable(error) from error
    return copies


def _walk(inside: str, root: Path) -> Iterator[Copy]:
    """Leaves out links that lead outside `root`, and whatever is neither a file nor a folder."""
    pending = [(inside, root)]
    for place, path in pending:
        if (target := Path(os.path.realpath(path))) != path:  # Unlike `is_symlink`, this also sees Windows' junctions.
            if target.is_relative_to(root):
                yield Copy(Message.LINK, place, Path(os.path.relpath(target, path.parent)))
        elif path.is_dir():
            yield Copy(Message.FOLDER, place, path)
            pending += [(f"{place}/{child.name}", child) for child in path.iterdir()]
        elif path.is_file() or path is root:
            yield Copy(Message.FILE, place, path, path.stat().st_size)


def _unreadable(error: OSError) -> ConfigurationError:
    return ConfigurationError(f"A shared path cannot be copied into the container: {error}.")
