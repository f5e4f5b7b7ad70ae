"""A worker and all forks that descend from it, as the supervisor tracks them. Nothing that they say is trusted."""

from __future__ import annotations

import errno
import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.linux import kernel
from codeagent_guest.linux.folders import Folder, unique_name
from codeagent_guest.linux.meter import BIRTH, is_readable, parent_and_group
from codeagent_guest.linux.notices import Notice
from codeagent_guest.resources import nest_of

_MAX_LAYERS = 16  # Of Landlock rules on one process.
_SPARE_LAYERS = 8  # A fork that takes a folder over needs no layer, so it gets one only up to here.


@dataclass(eq=False)
class Member:
    """One process. It may write to `work` and `nest`, and has its files in `archive` until it has settled."""

    name: str
    pid: int
    pidfd: int
    work: Folder
    nest: Folder
    layers: int
    archive: str | None = None
    is_settled: bool = False
    is_released: bool = False

    def is_running(self) -> bool:
        """While this holds, no other process can have the member's pid."""
        return not is_readable(self.pidfd)


@dataclass(eq=False)
class Permit:
    """Allows one fork. `ticket` is a secret between the host and the parent, and becomes the fork's name."""

    ticket: str
    channel: socket.socket
    parent: Member | None = None  # Set once the fork has been let through.
    archive: str | None = None


class Family:
    """The members are one process group, which the kernel kills when the supervisor lets go of it or dies."""

    def __init__(self, root: str, pid: int) -> None:
        self._root = root
        self._group = pid
        self._members: dict[int, Member] = {}
        self._archives: dict[str, int] = {}  # How many members need each.
        self._waiting: dict[Member, Notice] = {}
        self.size = 0
        os.setpgid(pid, pid)
        self._lifeline = kernel.kill_group_on_close(pid)
        os.rename(nest_of(os.path.join(root, str(pid))), os.path.join(root, nest := unique_name()))
        self.founder = Member(str(pid), pid, kernel.open_process(pid), Folder(root, str(pid)), Folder(root, nest), 1)
        self.founder.is_settled = True
        self._holders: dict[Folder, Member | None] = {self.founder.work: self.founder, self.founder.nest: None}
        self._add(self.founder)

    def member(self, pid: int) -> Member | None:
        member = self._members.get(pid)
        return member if member and not member.is_released and member.is_running() else None

    def new_archive(self, permit: Permit) -> int:
        permit.archive = os.path.join(self._root, unique_name())
        self._archives[permit.archive] = 1
        return os.open(permit.archive, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def let_fork(self, parent: Member, permit: Permit, notice: Notice) -> None:
        if parent.layers >= _MAX_LAYERS:
            notice.refuse(errno.E2BIG)
            return
        permit.parent = parent
        if not parent.is_settled and parent.archive and not permit.archive:
            permit.archive = parent.archive
            self._archives[parent.archive] += 1
        notice.let_through()

    def check_in(self, permit: Permit, notice: Notice) -> Member:
        """Tell the host which process the fork is. This comes before the fork can speak on the channel."""
        parent, pid = permit.parent, notice.thread
        assert parent
        pidfd = kernel.open_process(pid)  # This fails for a thread of another process.
        try:
            notice.confirm()
            socket.send_fds(permit.channel, [BIRTH.pack(pid)], [pidfd])
        except OSError:
            os.close(pidfd)
            raise
        self._add(member := Member(permit.ticket, pid, pidfd, parent.work, parent.nest, parent.layers, permit.archive))
        return member

    def cancel(self, permit: Permit) -> list[int]:
        """Kill the process that the permit may have made. Returns a pidfd for each that was killed."""
        self._drop_archive(permit.archive)
        if permit.parent is None:
            return []
        killed = []
        known = {pid for pid, member in self._members.items() if member.is_running()}
        kin = {(permit.parent.pid, self._group), (os.getpid(), self._group)}  # An orphan passes to the supervisor.
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            if pid not in known and parent_and_group(pid) in kin:
                with suppress(ProcessLookupError):
                    pidfd = kernel.open_process(pid)
                    if parent_and_group(pid) in kin:  # The pid has not passed to another process meanwhile.
                        kernel.kill_process(pidfd)
                        killed.append(pidfd)
                    else:
                        os.close(pidfd)
        return killed

    def settle(self, member: Member, notice: Notice) -> None:
        """Give a fork the folder that it knows if that is free, so that its paths hold, and else one of its own."""
        holder = self._holders[member.work]
        if holder and holder.is_released:  # The holder has been killed, but can write until it has ended.
            self._waiting[member] = notice
            return
        work = member.nest.new_child() if holder else member.work
        narrows = holder is not None or member.layers < _SPARE_LAYERS
        nest = member.nest.new_child() if narrows else member.nest
        self._holders |= {work: member, nest: None}
        work.users += 1
        nest.users += 1
        self._leave_folders(member)
        member.work, member.nest, member.layers, member.is_settled = work, nest, member.layers + narrows, True
        work.clear()
        os.symlink(work.path, os.path.join(self._root, member.name))  # For the host's meter.
        notice.answer(notice.give(work.open()) + (notice.give(nest.open()) << 16 if narrows else 0))

    def remove(self, member: Member) -> None:
        """For a member that has been released and has ended."""
        self.size -= 1
        if self._members.get(member.pid) is member:
            del self._members[member.pid]
        self._waiting.pop(member, None)
        self._drop_archive(member.archive)
        if member is not self.founder:
            with suppress(OSError):
                os.unlink(os.path.join(self._root, member.name))
        if self._holders[member.work] is member:
            self._holders[member.work] = None
        self._leave_folders(member)
        waiting, self._waiting = self._waiting, {}
        for heir, notice in waiting.items():
            try:
                self.settle(heir, notice)
            except OSError as error:
                notice.refuse(error.errno)

    def sweep(self) -> None:
        """No meter looks outside the working folders that are in use, so nothing may stay there."""
        for folder, holder in self._holders.items():
            if holder is None:
                folder.clear()

    def close(self) -> None:
        for descriptor in self._lifeline:
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-self._group, os.WNOHANG)[0]:
                pass

    def _add(self, member: Member) -> None:
        self._members[member.pid] = member
        self.size += 1
        member.work.users += 1
        member.nest.users += 1

    def _leave_folders(self, member: Member) -> None:
        for folder in [*member.work.leave(), *member.nest.leave()]:
            del self._holders[folder]

    def _drop_archive(self, archive: str | None) -> None:
        if archive:
            self._archives[archive] -= 1
            if not self._archives[archive]:
                del self._archives[archive]
                with suppress(OSError):
                    os.unlink(archive)
