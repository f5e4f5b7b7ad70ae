"""Pillow images in both directions, as raw pixels, so that no file format is parsed."""

from __future__ import annotations

from typing import Any

from PIL import Image

from codeagent_guest.wire.types import Builder, Malformed, Tagged


def describe(value: Any) -> Tagged | None:
    if not isinstance(value, Image.Image):
        return None
    pixels = value.tobytes()
    palette_mode = value.palette.mode if value.palette else "RGB"
    palette = bytes(value.getpalette(palette_mode) or ())
    return "pil.image", value.mode, *value.size, pixels, palette_mode, palette, value.info.get("transparency")


def _image(
    mode: str, width: int, height: int, pixels: bytes, palette_mode: str, palette: bytes, transparency: Any
) -> Image.Image:
    if mode not in Image.MODES or max(width, 1) * max(height, 1) > max(len(pixels) * (8 if mode == "1" else 1), 4096):
        raise Malformed("an image has an unknown mode or too few pixels")
    image = Image.frombytes(mode, (width, height), pixels)
    if palette:
        image.putpalette(palette, palette_mode)
    if transparency is not None:
        image.info["transparency"] = transparency
    return image


BUILDERS = {
    "pil.image": Builder(
        _image,
        (str, int, int, bytes, str, bytes, int | bytes | tuple | None),
        lambda _, width, height, *__: 500 + (abs(width * height) + 8 * abs(height)) // 64,
    )
}
