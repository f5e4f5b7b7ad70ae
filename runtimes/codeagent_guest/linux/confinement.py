"""How a forked worker locks itself down, and the proof that it works on this machine."""

from __future__ import annotations

import os
import resource
import socket
import struct
import sys
import zoneinfo
from collections.abc import Callable
from pathlib import Path
from typing import Any

import codeagent_guest
from codeagent_guest.linux import fallbacks, kernel, seccomp
from codeagent_guest.resources import nest_of, remove_folder

assert sys.platform == "linux"

MAX_DESCRIPTORS = seccomp.HANDOVER
OWN_MAPS = "/proc/self/maps"
_SYSTEM_PATHS = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"),
    *zoneinfo.TZPATH,  # conda keeps its own, outside the library folder.
    *("/etc/localtime", "/usr/share/fonts", "/usr/local/share/fonts", "/etc/mime.types"),
    *("/dev/urandom", "/proc/cpuinfo", "/sys/devices/system/cpu"),
)


class ResourceLimits:
    """Resource limits with no confinement: only for a worker that has a container to itself."""

    why_no_forks: str | None = "it is not confined"

    def __init__(self, memory_bytes: int, disk_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._limits = {
            resource.RLIMIT_FSIZE: disk_bytes,
            resource.RLIMIT_NOFILE: MAX_DESCRIPTORS,
            resource.RLIMIT_CORE: 0,
        }
        self.count_memory_from_here()

    def count_memory_from_here(self) -> None:
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        self._limits[resource.RLIMIT_AS] = size + self._memory_bytes

    def prepare(self, folder: str) -> None:
        os.close(seccomp.HANDOVER)
        self._limit_resources()

    def _limit_resources(self) -> None:
        for name, value in self._limits.items():
            hard = resource.getrlimit(name)[1]
            resource.setrlimit(name, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)

    def complete(self, shared: list[str]) -> None:
        pass

    def move(self, folder: str, nest: str | None) -> None:
        pass

    def prove(self, root: str) -> None:
        pass


class Confinement(ResourceLimits):
    """Landlock and seccomp. Worked out once in the template, and applied in each fork by `prepare` and `complete`."""

    def __init__(self, memory_bytes: int, disk_bytes: int) -> None:
        machine = os.uname().machine
        if machine not in seccomp.ARCHITECTURES or struct.calcsize("P") != 8:
            raise OSError(f"there is no system call filter for this Python on {machine}")
        self._filter = seccomp.Filter(machine)
        libraries = [*sys.path, os.path.join(sys.base_prefix, "lib"), *codeagent_guest.__path__]
        self._readable = _outermost([*_SYSTEM_PATHS, *libraries])
        self._libraries_are_foreign = _belong_to_others(libraries)
        super().__init__(memory_bytes, disk_bytes)

    def prepare(self, folder: str) -> None:
        """All that can be done before the host says which paths to share."""
        os.mkdir(nest := nest_of(folder))
        self._folder = folder
        self._ruleset = self._rules_for(folder, nest)
        # scikit-learn reads this file. An open descriptor keeps its /proc entry, and so the rule, in place.
        os.open(OWN_MAPS, os.O_PATH)
        self._ruleset.allow(OWN_MAPS, kernel.READ)
        self._limit_resources()
        kernel.forbid_new_privileges()
        self.why_no_forks = None if self._filter.install() else "this system lets no seccomp filter have a supervisor"
        os.chmod, os.utime = self._skipped_in_folder(os.chmod), self._skipped_in_folder(os.utime)
        fallbacks.install()

    def complete(self, shared: list[str]) -> None:
        self._shared = shared
        self._enforce(self._ruleset)
        kernel.drop_capabilities(keep_reading=self._libraries_are_foreign or _belong_to_others(shared))

    def move(self, folder: str, nest: str | None) -> None:
        """In a fork: work in `folder`. Given a nest, give up all other folders."""
        self._folder = folder
        if nest:
            self._enforce(self._rules_for(folder, nest))

    def prove(self, root: str) -> None:
        """Confine a fork, and raise unless it is refused a canary file and a socket, both made here."""
        canary, folder = Path(root, "canary"), Path(root, "proof")
        canary.touch()
        folder.mkdir()
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.write(writer, self._findings(canary, folder).encode())
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader) as pipe:
            findings = pipe.read()
        os.waitpid(pid, 0)
        canary.unlink()
        folder.rmdir()
        remove_folder(nest_of(str(folder)))
        if findings != "confined":
            raise OSError(findings or "a confined process crashed")

    def _rules_for(self, folder: str, nest: str) -> kernel.LandlockRuleset:
        ruleset = kernel.LandlockRuleset()
        for path in self._readable:
            ruleset.allow(path, kernel.READ)
        for path in (folder, nest, os.devnull):
            ruleset.allow(path, kernel.WRITE)
        return ruleset

    def _enforce(self, ruleset: kernel.LandlockRuleset) -> None:
        if kernel.thread_count() != 1:
            raise OSError("a second thread is running, and would stay unconfined")
        for path in self._shared:
            ruleset.allow(path, kernel.READ)
        ruleset.enforce()

    def _skipped_in_folder(self, change: Callable[..., None]) -> Callable[..., None]:
        """Make `change` do nothing inside the folder. seccomp denies it everywhere, which would break `shutil.copy`."""

        def skipped(path: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(path, int) or not Path(os.fsdecode(path)).resolve(strict=True).is_relative_to(self._folder):
                change(path, *args, **kwargs)

        return skipped

    def _findings(self, canary: Path, folder: Path) -> str:
        listener, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        listener.bind("")  # The kernel picks a name.
        listener.listen()
        try:
            self.prepare(str(folder))
            self.complete([])
        except OSError as error:
            return f"the kernel refused Landlock or seccomp ({error})"
        attempts: dict[str, Callable[[], object]] = {
            f"read {canary} (is the temporary folder inside a library folder?)": canary.read_bytes,
            "write a file outside its folder": lambda: canary.write_bytes(b"x"),
            "make a socket": socket.socket,
            "connect to a socket": lambda: client.connect(listener.getsockname()),
        }
        for action, attempt in attempts.items():
            try:
                attempt()
            except PermissionError:
                continue
            return f"a confined process could still {action}"
        return "confined"


def _outermost(paths: list[str]) -> list[str]:
    """Each rule costs time in every fork, so leave out those that another covers."""
    real = {Path(path).resolve() for path in paths if os.path.exists(path)}
    return [str(path) for path in real if real.isdisjoint(path.parents)]


def _belong_to_others(paths: list[str]) -> bool:
    """Whether root, without its capabilities, might be unable to read these."""
    if not paths or os.geteuid() != 0:
        return False
    real = [Path(path).resolve() for path in paths if os.path.exists(path)]
    return any(part.stat().st_uid != 0 for path in real for part in (path, *path.parents))
