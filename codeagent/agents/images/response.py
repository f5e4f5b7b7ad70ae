"""The result of the agents that answer with an image."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from codeagent.core.jsonable import is_for_a_model

if TYPE_CHECKING:
    import PIL.Image

    from codeagent.models.images import Size


@dataclass(frozen=True)
class Picture:
    """An image agent's answer as a tool's result. Code gets the image; a model, which cannot read base64, its size."""

    text: str
    generated: bool
    image: PIL.Image.Image | None

    def to_dict(self) -> dict[str, Any]:
        size = self.image and f"{self.image.width} x {self.image.height} pixels, not shown"
        return {"text": self.text, "generated": self.generated, "image": size}


@dataclass(frozen=True)
class ImageResponse:
    """`generated` tells whether a model made `image`, or it is the caller's own."""

    text: str
    generated: bool
    _source: PIL.Image.Image | bytes | None = field(repr=False)
    _size: Size | None = field(default=None, repr=False)

    @cached_property
    def image(self) -> PIL.Image.Image:
        """Decoded at first use."""
        from codeagent.agents.images.pixels import filling, upright

        if self._source is None:
            raise AttributeError("The input had no image and the model made none, so there is only `text`.")
        image = upright(self._source) if isinstance(self._source, bytes) else self._source
        return filling(image, self._size) if self._size else image

    def as_picture(self) -> Picture:
        return Picture(self.text, self.generated, None if self._source is None else self.image)

    def to_dict(self) -> dict[str, Any]:
        """`image` is a PNG in base64, at full size and with no metadata."""
        if is_for_a_model.get():
            return self.as_picture().to_dict()
        return {"text": self.text, "generated": self.generated, "image": None if self._source is None else self._png()}

    def _png(self) -> str:
        from codeagent.agents.images.pixels import as_shown

        image = as_shown(self.image, max(self.image.size), keep_alpha=True)
        image.save(file := io.BytesIO(), "png", compress_level=1)
        return base64.b64encode(file.getbuffer()).decode()
