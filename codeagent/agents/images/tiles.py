"""Cutting an image that is too long to be read whole into overlapping parts, and joining those again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from codeagent.core.errors import InputError
from codeagent.models import ImageLimits

if TYPE_CHECKING:
    import PIL.Image

LONGEST_SHAPE = 3  # Long side to short side. Up to this, a shrunk image keeps a third of the longest side allowed.
LEAST_SCALE = 0.6
READABLE_SIDE = 400  # In pixels. A short side is never shrunk below both this and `LEAST_SCALE` of itself.
_WIDTHS = (0.5, 0.35, 0.25, 0.2)  # The widths to try, as shares of the longest side. Narrower means fewer parts.
_TENTHS_PER_STEP = 9  # So each part shares a tenth of its length with the next.


@dataclass(frozen=True, slots=True)
class Cut:
    """An image is scaled so that its long side is `length`, and sent in `count` parts, none under `least_width`."""

    length: int
    count: int = 1
    least_width: int = 1


def plan(sizes: Sequence[tuple[int, int]], limits: ImageLimits, *, whole: bool = False) -> list[Cut]:
    """The sharpest cuts that keep to the model's count of images. With `whole`, no image is cut."""
    if len(sizes) > limits.max_count:
        raise InputError(f"The model takes {limits.max_count} images at most, not {len(sizes)}. Send fewer at a time.")
    if whole:
        return [_uncut(size, limits.max_side) for size in sizes]
    for share in (*_WIDTHS, 0):
        cuts = [_cut(size, limits.max_side, share) for size in sizes]
        if (count := sum(cut.count for cut in cuts)) <= limits.max_count:
            return cuts
    width, height = max(sizes, key=lambda size: max(size) / min(size))
    raise InputError(
        f"An image of {width:,} x {height:,} pixels is readable only in parts. That makes {count:,} images, and the "
        f"model has room for {limits.max_count}. Send a part of it, or fewer images, at a time."
    )


def _uncut(size: tuple[int, int], side: int) -> Cut:
    short, long = sorted(size)
    if (width := round(short * side / long)) < _least_width(short) and long > LONGEST_SHAPE * short:
        raise InputError(
            f"An image of {size[0]:,} x {size[1]:,} pixels must be sent whole here, and would be shrunk to {width} "
            f"pixels across. Crop it, or scale it to {side:,} pixels or less yourself."
        )
    return Cut(side)


def _cut(size: tuple[int, int], side: int, share: float) -> Cut:
    short, long = sorted(size)
    if long <= max(side, LONGEST_SHAPE * short):
        return Cut(side)
    least = _least_width(short)
    length = round(long * max(min(short, side * share), least) / short)
    tenth = max(side // 10, 1)
    count = math.ceil((length - tenth) / (tenth * _TENTHS_PER_STEP))
    return Cut(length, count, least) if count > 1 else Cut(side)


def _least_width(short: int) -> int:
    return min(math.ceil(short * LEAST_SCALE), READABLE_SIDE)


def cut_up(image: PIL.Image.Image, count: int) -> list[PIL.Image.Image]:
    length = max(image.size)
    tenth = math.ceil(length / (count * _TENTHS_PER_STEP + 1))
    starts = (number * tenth * _TENTHS_PER_STEP for number in range(count))
    spans = [(start, min(start + 10 * tenth, length)) for start in starts if start + tenth < length]
    if image.height > image.width:
        return [image.crop((0, start, image.width, end)) for start, end in spans]
    return [image.crop((start, 0, end, image.height)) for start, end in spans]


def joined(parts: Sequence[PIL.Image.Image], *, is_tall: bool) -> PIL.Image.Image:
    """The image that `cut_up` was given, at the scale of its first part."""
    from PIL import Image

    turned = [part if is_tall else part.transpose(Image.Transpose.TRANSPOSE) for part in parts]
    width, step = turned[0].width, round(turned[0].height * _TENTHS_PER_STEP / 10)
    scaled = [part.resize((width, round(part.height * width / part.width))) for part in turned]
    image = Image.new(parts[0].mode, (width, step * (len(parts) - 1) + scaled[-1].height))
    for number, part in enumerate(scaled):
        image.paste(part, (0, number * step))
    return image if is_tall else image.transpose(Image.Transpose.TRANSPOSE)
