"""The journal of a run that is replayed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from codeagent.core.actions import Steps
from codeagent.core.errors import ErrorCode, LimitExceeded, RunDiverged, StoreError
from codeagent.core.hooks import LEARN_FROM_FAILURE
from codeagent.core.run import Perform, Step
from codeagent.core.text import clip
from codeagent.store.alignment import is_added, path
from codeagent.store.codec import Codec, error_from_json
from codeagent.store.journal import Journal, changed_lines, given
from codeagent.store.records import RunRecord, StepRecord


class Replayer(Journal):
    """Performs nothing and writes nothing. Given the agent's `prompt`, it also insists on the same settings."""

    def __init__(
        self, run: RunRecord, recorded: list[StepRecord], codec: Codec, prompt: str | None, *, is_latest: bool
    ) -> None:
        super().__init__(run.run_id, recorded, codec)
        self._run = run
        self._prompt = prompt
        # The parts of a request that hold the library's own wording. Types may be worded anew with a new format.
        self._worded = {"messages", "tools"} | (set() if is_latest else {"output type"})
        self._requests = [record for record in recorded if record.kind == "CallModel"]

    def _difference(self, recorded: StepRecord, asked: StepRecord) -> str | None:
        if self._prompt is None or not asked.kind == recorded.kind == "CallModel":
            return super()._difference(recorded, asked)
        # Any request will do, since the run may have been resumed or forked under other settings.
        now, earlier = asked.effect["request"], [each.effect["request"] for each in self._requests]
        recorded_values = {name: [each[name] for each in earlier if name in each] for name in now.keys() - self._worded}
        changed = sorted(name for name, values in recorded_values.items() if values and now[name] not in values)
        if self._prompt in _system_text(asked) and not any(
            self._prompt in _system_text(each) for each in self._requests
        ):
            changed.append("prompt")
        lines = changed_lines(recorded.asked, asked.asked)
        return f"CallModel differs in its {' and '.join(changed)}.{lines}" if changed else None

    def _take(
        self, key: str, step: Step, perform: Perform, asked: StepRecord, recorded: StepRecord | None
    ) -> Steps[Any]:
        if asked.kind == "CallHook" and not recorded:
            is_last = asked.effect["name"] == LEARN_FROM_FAILURE
            if is_last or self._run.status == "succeeded" or self._records.is_past(asked.place):
                return given(None)  # The agent had no such function then.
        elif asked.kind == "ListTools" and not recorded:
            # A replay cannot ask a new server, so it uses the listing recorded at the same position.
            for each in reversed(self._records.gap(asked.place)):
                if each.effect.get("toolset") == asked.effect["toolset"] and each.outcome:
                    return self._recall(step, each.outcome)
            return given(())
        if asked.kind == "AskApproval" and is_added(asked.place) and not recorded:
            if self._prompt is None and (verdict := self._records.past_verdict(asked)) is not None:
                return given(verdict)
            step = replace(step, path=path(asked.place[:-2]))
        if self._run.error and self._run.error["type"] == LimitExceeded.__name__:
            raise error_from_json(self._run.error)  # A limit stops a run between steps, and may be one of time.
        if self._run.status in ("succeeded", "failed") and not recorded:
            difference = f"the run had no such step, and now asks for {asked.kind} {clip(asked.asked, 300)}"
            self._halt(RunDiverged(self.run_id, step.path, difference))
        raise StoreError(
            f"Run {self.run_id} is {self._run.status}, and its journal ends at step {step.path}. "
            "Go on with it with agent.resume().",
            code=ErrorCode.RUN_CONFLICT,
        )


def _system_text(record: StepRecord) -> str:
    said = (part for message in record.effect["new"] if message["role"] == "system" for part in message["parts"])
    return "".join(part.get("text", "") for part in said)
