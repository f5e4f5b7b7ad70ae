"""Keeps a thread going on a model whose context window is smaller than was assumed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from codeagent.core.actions import Steps
from codeagent.core.effects import CallModel
from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.events import Retry
from codeagent.core.messages import Message
from codeagent.core.run import Perform, Step


class ForgetOnOverflow:
    """A layer that answers a request that was too long by leaving out the older half of the history."""

    def __init__(self, history: Sequence[Message]) -> None:
        self._shown = history
        self._forgotten: set[int] = set()  # By id(), since the run itself may say the same words.

    def __call__(self, step: Step, perform: Perform) -> Steps[Any]:
        if not isinstance(effect := step.effect, CallModel):
            return (yield from perform(step))
        while True:
            messages = tuple(each for each in effect.request.messages if id(each) not in self._forgotten)
            shorter = replace(effect, request=replace(effect.request, messages=messages))
            try:
                return (yield from perform(replace(step, effect=shorter)))
            except ModelError as error:
                has_history = self._shown and any(each is self._shown[-1] for each in messages)
                if error.code != ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED or not has_history:
                    raise
            self._forget_older_half()
            yield from step.run.announce(Retry("The thread is too long for the model; sending less.", reset=True))

    def _forget_older_half(self) -> None:
        """It cuts before a user's message, which never stands between a call and its result."""
        count = len(self._shown)
        cut = next((at for at in range(max(count // 2, 1), count) if self._shown[at].role == "user"), count)
        self._forgotten.update(map(id, self._shown[:cut]))
        self._shown = self._shown[cut:]
