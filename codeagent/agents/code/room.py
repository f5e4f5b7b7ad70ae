"""How much of the data a model is shown. It decides only wording, so a stored run replays on any model."""

from __future__ import annotations

from dataclasses import dataclass

from codeagent.core.history import ASSUMED_CONTEXT_WINDOW, BYTES_PER_TOKEN
from codeagent.core.run import Run

_REQUESTS_IN_A_RUN = 10  # Each request pays again for all that came before it.
_LEAST, _MOST_FOR_DATA, _MOST_FOR_A_LOOK = 1000, 60_000, 24_000


@dataclass(frozen=True, slots=True)
class Room:
    """In characters: for the description of the data, for the output of one look, and for that of all looks."""

    data: int
    look: int
    looks: int

    @classmethod
    def of(cls, run: Run) -> Room:
        windows = [model.context_window or ASSUMED_CONTEXT_WINDOW for model in run.models.values()]
        tokens = min([*windows, run.budget.limits.cap("tokens") / _REQUESTS_IN_A_RUN])
        whole = int(tokens * BYTES_PER_TOKEN)
        shares = min(whole // 8, _MOST_FOR_DATA), min(whole // 12, _MOST_FOR_A_LOOK), whole // 2
        return cls(*(max(share, _LEAST) for share in shares))
