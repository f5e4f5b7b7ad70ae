"""The files that the code made. Only a PNG goes into a report: any other kind may carry markup or a script."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field

from codeagent.core.errors import InputError
from codeagent.core.execution import Artifact

MOST_FIGURES, MOST_FIGURE_BYTES, MOST_NAMES = 20, 10_000_000, 50
_MOST_PIXELS = 25_000_000


@dataclass
class SortedArtifacts:
    """Figures are addresses by name. `unnamed` counts the files past those that are `listed`."""

    figures: dict[str, str] = field(default_factory=dict)
    listed: list[Artifact] = field(default_factory=list)
    unnamed: int = 0


def sort_artifacts(artifacts: Sequence[Artifact]) -> SortedArtifacts:
    found, room = SortedArtifacts(), MOST_FIGURE_BYTES
    for artifact in artifacts:
        if len(found.figures) < MOST_FIGURES and len(artifact.data) <= room and _is_png(artifact):
            found.figures[artifact.name] = data_uri(artifact.data)
            room -= len(artifact.data)
        elif len(found.listed) < MOST_NAMES:
            found.listed.append(artifact)
        else:
            found.unnamed += 1
    return found


def data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _is_png(artifact: Artifact) -> bool:
    if artifact.media_type != "image/png":
        return False
    from codeagent.agents.images.pixels import untrusted_png

    try:
        untrusted_png(artifact.data, _MOST_PIXELS)
    except InputError:
        return False
    return True
