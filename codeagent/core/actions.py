"""The three things a driver can do.

The interpreter turns a flow's effects into `Steps`, a generator of these actions. Drivers never close steps: they
throw the interruption in and carry on to the end, so steps may yield clean-up actions from `finally`.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from codeagent.core.cancel import CancelSignal
from codeagent.core.events import Event

T = TypeVar("T")


class Cancelled(BaseException):
    """Thrown into steps whose result nobody wants any more."""


class TimedOut(Exception):
    """An `Io` took longer than its `seconds`. If it ran in a thread, it is still running."""


class Action(Generic[T]):
    __slots__ = ()

    def __iter__(self) -> Generator[Action[Any], Any, T]:
        result: T = yield self
        return result


Steps = Generator[Action[Any], Any, T]


@dataclass(frozen=True, slots=True)
class Io(Action[T]):
    """Work in one or both forms. A driver lacking its own form uses a thread, or the background loop."""

    blocking: Callable[[], T] | None = None
    awaitable: Callable[[], Awaitable[T]] | None = None
    seconds: float | None = None


@dataclass(frozen=True, slots=True)
class Fork(Action[list[T]]):
    branches: Sequence[Steps[T]]
    limit: int | None = None


@dataclass(frozen=True, slots=True)
class Publish(Action[None]):
    event: Event


def sleep(seconds: float, cancel: CancelSignal) -> Io[Any]:
    return Io(lambda: cancel.wait(seconds), lambda: asyncio.sleep(seconds))


def wait_for(result: Awaitable[T], seconds: float | None = None) -> Io[T]:
    return Io(awaitable=lambda: result, seconds=seconds)


def call_function(function: Callable[[], Any], seconds: float | None = None) -> Steps[Any]:
    """Call a user's function, which may be sync, async, or sync and returning an awaitable."""
    if inspect.iscoroutinefunction(function):
        return (yield from Io(awaitable=function, seconds=seconds))
    result = yield from Io(blocking=function, seconds=seconds)
    if inspect.isawaitable(result):
        return (yield from wait_for(result, seconds))
    return result
