"""What a fork of the template does: cut its ties, confine itself, and serve one sandbox."""

from __future__ import annotations

import os
import select
import signal
import sys
from contextlib import suppress
from typing import BinaryIO, NoReturn

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.artifacts import SCRATCH
from codeagent_guest.executor import Dialect
from codeagent_guest.link import Link
from codeagent_guest.linux import kernel
from codeagent_guest.linux.confinement import ResourceLimits
from codeagent_guest.seeding import reseed_after_fork
from codeagent_guest.session import Session
from codeagent_guest.warming import rehearse

_CHANNEL = 3


def run_worker(channel: int, root: str, template_pid: int, confinement: ResourceLimits, dialect: Dialect) -> NoReturn:
    """The worker's folder is `root/PID`. It talks on the socket `channel`, and closes every other descriptor."""
    try:
        kernel.die_with_parent()  # Sound here, because the template has only the one thread.
        if os.getppid() == template_pid:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _keep_only(channel)
            confinement.prepare(_enter_folder(root))
            reseed_after_fork()
            if not select.select([_CHANNEL], [], [], 0)[0]:
                rehearse(dialect)
            with open(_CHANNEL, "rb") as reader, open(_CHANNEL, "wb", closefd=False) as writer:
                Session(Link(reader, writer), dialect, _capture_descriptors()).serve(confinement.complete)
    finally:
        os._exit(1)


def _keep_only(channel: int) -> None:
    """Descriptors 0 to 2 are already the null device."""
    os.dup2(channel, _CHANNEL)
    os.closerange(_CHANNEL + 1, os.sysconf("SC_OPEN_MAX"))


def _capture_descriptors() -> BinaryIO:
    """Point descriptors 1 and 2 at a pipe, which drops what it cannot hold until the step ends."""
    reader, writer = os.pipe2(os.O_NONBLOCK)
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    return open(reader, "rb", 0)


def _enter_folder(root: str) -> str:
    folder = os.path.join(root, str(os.getpid()))
    os.mkdir(folder)
    os.chdir(folder)
    os.mkdir(SCRATCH)
    use_scratch(os.path.join(folder, SCRATCH))
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as score:
        score.write(b"1000")  # If the machine runs out of memory, this process goes before the host.
    return folder


def use_scratch(folder: str) -> None:
    os.environ.update(HOME=folder, TMPDIR=folder)
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = folder  # type: ignore[attr-defined]
