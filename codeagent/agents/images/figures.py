"""Showing a model the figures that its code drew."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from codeagent.agents.images.encoding import BYTES_PER_REQUEST, encode_image, image_parts, strictest_limits
from codeagent.core.errors import InputError
from codeagent.core.execution import Artifact
from codeagent.core.messages import Message, Part, Text
from codeagent.core.model import Model
from codeagent.core.text import clip
from codeagent.models import ImageLimits

MOST_PER_STEP = 4
MOST_PER_CONVERSATION = 12
MOST_PIXELS = 16_000_000


def figure_parts(artifacts: Sequence[Artifact], earlier: Sequence[Message], models: Iterable[Model]) -> list[Part]:
    """Each PNG among the artifacts, after its name. The model is told of those that it does not get."""
    figures = [artifact for artifact in artifacts if artifact.media_type == "image/png"]
    limits = strictest_limits(models)
    limits = replace(limits, max_bytes=min(limits.max_bytes, BYTES_PER_REQUEST // MOST_PER_CONVERSATION))
    room = min(limits.max_count, MOST_PER_CONVERSATION) - len(image_parts(earlier))
    shown = figures[: max(min(room, MOST_PER_STEP), 0)]
    parts = [part for figure in shown for part in _labelled(figure, limits)]
    if len(shown) < len(figures):
        parts.append(Text(f"\n\n{len(figures) - len(shown)} more figures were drawn, too many to show."))
    return parts


def _labelled(figure: Artifact, limits: ImageLimits) -> list[Part]:
    from codeagent.agents.images.pixels import untrusted_png

    name = clip(figure.name, 100)
    try:
        return [Text(f"\n\n{name}:"), encode_image(untrusted_png(figure.data, MOST_PIXELS), limits)]
    except InputError as error:
        return [Text(f"\n\n{name} is not shown. {error.message}")]
