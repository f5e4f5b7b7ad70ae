"""Opening an image safely, and making its pixels what a viewer would show. Importing this module loads Pillow."""

from __future__ import annotations

import base64
import io
import itertools
import math
import threading
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from PIL import ExifTags, Image, ImageChops, ImageFile, ImageFilter, ImageOps, PngImagePlugin, UnidentifiedImageError
from typing_extensions import Buffer

from codeagent.core import messages
from codeagent.core.errors import InputError
from codeagent.core.image_files import STRIPPERS
from codeagent.core.text import clip, printable

MOST_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "AVIF")  # Not all of Pillow's: EPS would start Ghostscript.

_DEEP_GREYS = (255, 4095, 65535)  # Cameras and scanners often fill only 8 or 12 of the 16 bits.
_NEARLY_WHITE = 230
_STRAY_WHITE = 0.05  # Of an outline. Up to this share is taken for glints on a cut-out photo.
_LEAST_QUALITY, _BEST_QUALITY = 40, 90
_UNSEEN_SHIFT = 3  # Of 255.
_MOST_METADATA_BYTES = 4_000_000  # A file with more ahead of its pixels is encoded again.
_loading = threading.Lock()  # Pillow loads lazily and not thread-safely, and threads may share a caller's image.


def upright(source: Image.Image | bytes | Path, side: int | None = None) -> Image.Image:
    """A decoded copy, turned as its EXIF data says. A JPEG may come out smaller, though not below `side`."""
    with _opened(source) as image:
        if image is source:
            with _loading:
                image.load()
                return ImageOps.exif_transpose(image)
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise ValueError("it has several pages. Give each page as an image (see PIL.ImageSequence)")
        if side:
            image.draft(None, _fitted(image.size, side))
        _check_size(image)
        return ImageOps.exif_transpose(image)


def size_of(source: Image.Image | bytes | Path) -> tuple[int, int]:
    """As stored, which may be on its side. This reads only a file's header."""
    with _opened(source) as image:
        return image.size


@contextmanager
def _opened(source: Image.Image | bytes | Path) -> Iterator[Image.Image]:
    with _explained(source):
        if isinstance(source, Image.Image):
            _check_size(source)
            yield source
        else:
            with Image.open(source if isinstance(source, Path) else io.BytesIO(source), formats=FORMATS) as image:
                yield image


def as_shown(source: Image.Image | bytes | Path, side: int, *, keep_alpha: bool = False) -> Image.Image:
    """Upright, opaque unless `keep_alpha`, in 8-bit grey or sRGB, at most `side` each way, with no metadata."""
    image = upright(source, side)
    with _explained(source):
        profile = image.info.get("icc_profile")
        image = shrunk(_eight_bit(image), side)
        if image.mode == "RGBA" and not keep_alpha:
            image = _flattened(image)
        image = _in_srgb(image, profile)
    image.info = {}
    return image


def encoded(
    source: Image.Image | bytes | Path, side: int, most_bytes: int, least_side: int = 1, kept: Container[str] = ()
) -> messages.Image:
    """PNG if that fits, else JPEG, shrunk until it does. Raises `InputError` for what cannot be read.

    A file in one of the `kept` formats goes as it is if it can, less its metadata. If not, a JPEG still stays one.
    """
    with _opened(source) as image:
        format = "jpeg" if image.format == "MPO" else str(image.format).lower()  # MPO: further JPEGs follow the first.
        may_keep = format in kept and not messages.encodes_as_png.get()
        is_small_file = image is not source and max(image.size) <= side
        if may_keep and is_small_file and (file := _stripped(cast("ImageFile.ImageFile", image), format, most_bytes)):
            return _part(file, format)
        is_photo = may_keep and format == "jpeg"
        quality = _quality_of(image) if is_photo else _BEST_QUALITY
    image = as_shown(source, side)
    # On photos, run-length coding is as small as the default and twice as fast.
    if not is_photo and (part := _saved(image, most_bytes, "png", compress_type=zlib.Z_RLE)):
        return part
    while not (part := _saved(image, most_bytes, "jpeg", quality=quality)):
        if max(image.size) <= least_side:
            raise InputError(
                f"An image would be unreadable in the {most_bytes:,} bytes that the request has for it. "
                "Send fewer or smaller images at a time."
            )
        image = shrunk(image, max(max(image.size) * 3 // 4, least_side))
    return part


def _stripped(image: ImageFile.ImageFile, format: str, most_bytes: int) -> bytes | None:
    """The file without its metadata, if that fits, and looks the same to a model as the whole does in a viewer."""
    assert image.fp
    image.fp.seek(0)
    file = STRIPPERS[format](image.fp.read(most_bytes + _MOST_METADATA_BYTES))
    if file is None or len(file) > most_bytes or image.mode == "CMYK":
        return None
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 or not _is_srgb(image.info.get("icc_profile")):
        return None
    image.draft("L", (1, 1))  # A JPEG is still read to its end, but few of its pixels are worked out.
    image.load()  # Refuses a damaged file.
    is_opaque = not image.has_transparency_data or image.convert("RGBA").getchannel("A").getextrema()[0] == 255
    return file if is_opaque else None


def _quality_of(jpeg: Any) -> int:
    """A little under the file's own, since finer coding adds only bytes. A quality point is 74 in a table's sum."""
    coarseness = sum(jpeg.quantization.get(0, ())) // 74
    return min(max(96 - coarseness, _LEAST_QUALITY), _BEST_QUALITY)


@lru_cache(maxsize=8)
def _is_srgb(profile: bytes | None) -> bool:
    """Judged by what it does to colours, since sRGB has many profiles under many names."""
    colours = bytes(itertools.chain(*itertools.product(range(0, 256, 17), repeat=3)))
    swatch = Image.frombytes("RGB", (len(colours) // 3, 1), colours)
    return max(ImageChops.difference(swatch, _in_srgb(swatch, profile)).tobytes()) <= _UNSEEN_SHIFT


def _part(file: Buffer, format: str) -> messages.Image:
    return messages.Image(base64.b64encode(file).decode(), f"image/{format}")


def _saved(image: Image.Image, most_bytes: int, format: str, **options: Any) -> messages.Image | None:
    try:
        image.save(file := _CappedFile(most_bytes), format, **options)
    except _Full:
        return None
    return _part(file.getbuffer(), format)


class _Full(Exception):
    pass


class _CappedFile(io.BytesIO):
    """Stops an encoder as soon as its output is too large."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, data: Buffer, /) -> int:
        count = super().write(data)
        if self.tell() > self._most_bytes:
            raise _Full
        return count


def untrusted_png(data: bytes, most_pixels: int) -> Image.Image:
    """Open the data only as PNG, so that its author cannot choose which decoder runs."""
    with _explained(data):
        image = PngImagePlugin.PngImageFile(io.BytesIO(data))
        _check_size(image, most_pixels)
        return image


def media_type(data: bytes) -> str:
    with Image.open(io.BytesIO(data), formats=FORMATS) as image:
        return image.get_format_mimetype() or "image/png"


def filling(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scaled to cover `size`, with what overhangs trimmed evenly."""
    return image if image.size == size else ImageOps.fit(_eight_bit(image), size, Image.Resampling.LANCZOS)


def shrunk(image: Image.Image, side: int) -> Image.Image:
    if max(image.size) <= side:
        return image
    return image.resize(_fitted(image.size, side), Image.Resampling.BICUBIC, reducing_gap=2)


def _fitted(size: tuple[int, int], side: int) -> tuple[int, int]:
    scale = min(side / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _check_size(image: Image.Image, most_pixels: int = MOST_PIXELS) -> None:
    if not 0 < image.width * image.height <= most_pixels:
        raise ValueError(f"it is {image.width} x {image.height}, and an image must have 1 to {most_pixels:,} pixels")


@contextmanager
def _explained(source: object) -> Iterator[None]:
    name = f"The image {source}" if isinstance(source, Path) else "The image"
    try:
        yield
    except UnidentifiedImageError:
        if source.startswith(b"%PDF-") if isinstance(source, bytes) else str(source).lower().endswith(".pdf"):
            raise InputError(f"{name} is a PDF. Give it to a ParsedAgent or a ChatAgent as Document(...).") from None
        raise InputError(f"{name} is damaged, or is none of {', '.join(FORMATS)}. Save it as one of those.") from None
    except Exception as error:  # Pillow's decoders report damage with exceptions of many types.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, AssertionError) and getattr(source, "fp", True) is None:
            reason = "its file was closed before its pixels were read. Pass the file's Path, or call load() first"
        raise InputError(f"{name} cannot be read: {printable(clip(reason, 300)).rstrip('.')}.") from None


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _scaled_grey(image)
    if image.has_transparency_data:
        return (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _scaled_grey(image: Image.Image) -> Image.Image:
    """Scale to 8 bits. Pillow's own conversion clips at 255, which turns most of a 16-bit image white."""
    whites = (1, *_DEEP_GREYS) if image.mode == "F" else _DEEP_GREYS
    image = image.convert("F")
    low, high = cast("tuple[float, float]", image.getextrema())
    if not math.isfinite(high - low):
        raise ValueError("some of its pixels are not finite numbers. Replace them")
    black = min(low, 0)
    white = next((white for white in whites if high <= white and not black), high)
    scale = 255 / (white - black or 1)
    return image.point(lambda value: (value - black) * scale + 0.5).convert("L")


def _flattened(image: Image.Image) -> Image.Image:
    """Models drop the alpha channel."""
    alpha = image.getchannel("A")
    flat = Image.new("RGB", image.size, _background(image.convert("L"), alpha))
    flat.paste(image, mask=alpha)
    return flat


def _background(grey: Image.Image, alpha: Image.Image) -> str:
    """White, unless shapes would vanish on it, as white text beside a dark logo does."""
    if alpha.getbbox() and not any(grey.histogram(alpha)[:_NEARLY_WHITE]):
        return "black"
    outline = grey.histogram(alpha.point(lambda each: 255 * (each > 127)).filter(ImageFilter.FIND_EDGES))
    return "darkgrey" if sum(outline[_NEARLY_WHITE:]) > sum(outline) * _STRAY_WHITE else "white"


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode == "L":
        return image
    mode = "RGBA" if image.mode == "RGBA" else "RGB"
    if profile:
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # Viewers, too, ignore a profile that does not fit.
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode) or image
    return image.convert(mode)
