"""Threads and the journals of runs, in SQLite or PostgreSQL."""

from codeagent.core.errors import needs_extra

with needs_extra("store", "A Store"):
    from codeagent.store.recorder import pause
    from codeagent.store.records import Difference, RunRecord, StepRecord, TaskRecord, ThreadRecord
    from codeagent.store.store import Store

__all__ = ["Difference", "RunRecord", "StepRecord", "Store", "TaskRecord", "ThreadRecord", "pause"]
