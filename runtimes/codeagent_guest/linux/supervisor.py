"""The template's answers to the calls that a worker cannot make on its own: forking, signalling, and its requests.

Each worker sends in the listener of its seccomp filter, which its forks inherit. A fork is let through only on a permit
from the host, and must then check in with the permit's ticket.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Container
from functools import partial

# ruff: noqa: E402 (a type checker for another platform stops here, before the imports that it would miss)
assert sys.platform == "linux"

from codeagent_guest.linux import kernel, seccomp
from codeagent_guest.linux.family import Family, Member, Permit
from codeagent_guest.linux.notices import Notice, Request

_SWEEP_SECONDS = 0.05
_THREAD_ID_FLAGS = 0x01200000  # CLONE_CHILD_SETTID and CLONE_CHILD_CLEARTID, which glibc's fork passes.


class Supervisor:
    """`workers` holds the pids of the template's own children that have not been released."""

    def __init__(self, root: str, workers: Container[int]) -> None:
        self._root = root
        self._workers = workers
        self._calls = seccomp.supervised_calls()
        self._poller = select.epoll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._due: dict[int, tuple[Callable[[int], None], int]] = {}
        self._listeners: dict[int, int] = {}  # By the pid of the worker that sent each, as are the families.
        self._families: dict[int, Family] = {}
        self._members: dict[str, tuple[Family, Member]] = {}
        self._permits: dict[str, Permit] = {}  # By the parent's name.
        self._next_sweep = 0.0
        kernel.adopt_orphans()
        self._arrivals, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._arrivals.setblocking(False)
        with theirs:
            os.dup2(theirs.fileno(), seccomp.HANDOVER)
        self._watch(self._arrivals.fileno(), self._take_listener)

    def wake_for(self, descriptor: int) -> None:
        self._watch(descriptor, lambda _: None)

    def wait(self, seconds: float | None) -> None:
        """Until there is something for `act` to do, or the descriptor given to `wake_for` can be read."""
        events = self._poller.poll(_SWEEP_SECONDS if seconds is None and self._families else seconds)
        self._due = {descriptor: (self._handlers[descriptor], flags) for descriptor, flags in events}

    def act(self) -> None:
        for descriptor, (handler, flags) in self._due.items():
            if self._handlers.get(descriptor) is handler:  # It has not been closed since the event.
                handler(flags)
        if self._families and time.monotonic() > self._next_sweep:
            for family in self._families.values():
                family.sweep()
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS

    def permit(self, parent: str, ticket: str, channel: socket.socket) -> None:
        self._cancel(parent)
        if parent in self._members or (parent.isdigit() and int(parent) in self._workers):
            self._permits[parent] = Permit(ticket, channel)
        else:
            channel.close()

    def release(self, name: str) -> bool:
        """Kill a member of a family, or cancel the fork that was to get this name. False if it is no member."""
        for parent in [parent for parent, permit in self._permits.items() if name in (parent, permit.ticket)]:
            if self._permits[parent].parent:  # It may be in the middle of forking, and hide the fork from a search.
                kernel.kill_process(self._members[parent][1].pidfd)
            self._cancel(parent)
        if name not in self._members:
            if name.isdigit():
                self._drop_listener(int(name))
            return False
        family, member = self._members.pop(name)
        member.is_released = True
        kernel.kill_process(member.pidfd)
        self._reap_later(member.pidfd, partial(self._remove, family, member))
        return True

    def close(self) -> None:
        for name in list(self._members):
            self.release(name)
        while self._families:
            self.wait(None)
            self.act()

    def _watch(self, descriptor: int, handler: Callable[[int], None]) -> None:
        self._handlers[descriptor] = handler
        self._poller.register(descriptor, select.EPOLLIN)

    def _close(self, descriptor: int) -> None:
        del self._handlers[descriptor]
        self._poller.unregister(descriptor)
        os.close(descriptor)

    def _take_listener(self, _: int) -> None:
        message, descriptors, _, _ = socket.recv_fds(self._arrivals, 32, 1)
        for listener in descriptors:
            if (pid := int(message)) in self._workers:
                self._listeners[pid] = listener
                self._watch(listener, partial(self._take_notice, pid))
            else:
                os.close(listener)

    def _drop_listener(self, founder: int) -> None:
        if founder in self._listeners:
            self._close(self._listeners.pop(founder))

    def _take_notice(self, founder: int, flags: int) -> None:
        if not flags & select.EPOLLIN:  # Every process with this filter has ended.
            self._drop_listener(founder)
            return
        try:
            notice = Notice(self._listeners[founder])
        except OSError:
            return
        try:
            self._decide(founder, notice)
        except OSError as error:
            notice.refuse(error.errno)

    def _decide(self, founder: int, notice: Notice) -> None:
        call, (first, second, third, *_) = self._calls[notice.number], notice.arguments
        if call in ("kill", "tgkill"):  # Allowed only within the caller's own process.
            is_own = os.path.exists(f"/proc/{first & 0xFFFFFFFF}/task/{notice.thread}")
            return notice.let_through() if is_own else notice.refuse()
        request = second & 0xFFFFFFFF if call == "ioctl" else None
        if request == Request.MAPS:
            return notice.answer(notice.give(os.open(f"/proc/{notice.thread}/maps", os.O_RDONLY)))
        if founder not in self._families and str(founder) in self._permits:
            self._families[founder] = new = Family(self._root, founder)
            self._members[new.founder.name] = new, new.founder
        if not (family := self._families.get(founder)):
            return notice.refuse()
        if not (member := family.member(notice.thread)):
            return self._check_in(family, f"f{third:x}", notice) if request == Request.CHECK_IN else notice.refuse()
        permit = self._permits.get(member.name)
        is_plain_fork = call == "fork" or (call == "clone" and first & ~_THREAD_ID_FLAGS == signal.SIGCHLD)
        if request == Request.SETTLE and not member.is_settled:
            family.settle(member, notice)
        elif request == Request.GIVE_UP:  # The thread that forked is here, so any fork that it made can be found.
            self._cancel(member.name)
            notice.answer(0)
        elif permit and not permit.parent and request == Request.ARCHIVE and not permit.archive:
            notice.answer(notice.give(family.new_archive(permit)))
        elif permit and not permit.parent and is_plain_fork:
            family.let_fork(member, permit, notice)
        else:
            notice.refuse()
        return None

    def _check_in(self, family: Family, ticket: str, notice: Notice) -> None:
        for parent, permit in self._permits.items():
            if permit.ticket == ticket and permit.parent and self._members[parent][0] is family:
                self._members[ticket] = family, family.check_in(permit, notice)
                del self._permits[parent]
                notice.answer(notice.give(permit.channel.detach()))
                return
        notice.refuse()

    def _cancel(self, parent: str) -> None:
        if not (permit := self._permits.pop(parent, None)):
            return
        permit.channel.close()
        if parent in self._members:
            for pidfd in self._members[parent][0].cancel(permit):
                self._reap_later(pidfd, lambda: None)

    def _reap_later(self, pidfd: int, then: Callable[[], None]) -> None:
        def reap(_: int) -> None:
            kernel.reap_process(pidfd)
            self._close(pidfd)
            then()

        self._watch(pidfd, reap)

    def _remove(self, family: Family, member: Member) -> None:
        family.remove(member)
        if not family.size:
            family.close()
            self._drop_listener(family.founder.pid)
            del self._families[family.founder.pid]
