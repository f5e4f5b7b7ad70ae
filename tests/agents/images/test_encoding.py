import base64
import io
import random
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageOps, PngImagePlugin

from codeagent import InputError, get_model
from codeagent.agents.images import encoding
from codeagent.agents.images.encoding import encode_image, encode_images, strictest_limits
from codeagent.models import DEFAULT_IMAGE_LIMITS, ImageLimits
from tests.support.images import BLUE, RED, opened, saved, solid

WHITE, BLACK = (255, 255, 255), (0, 0, 0)


def halves(left=RED, right=BLUE, mode="RGB"):
    image = solid(left, (64, 32), mode)
    image.paste(solid(right, (32, 32), mode), (32, 0))
    return image


def noise(side):
    return Image.frombytes("RGB", (side, side), random.Random(0).randbytes(side * side * 3))


def colours(source):
    image = opened(encode_image(source)).convert("RGB")
    return pytest.approx([*image.getpixel((8, 16)), *image.getpixel((56, 16))], abs=4)


def test_a_pil_image_bytes_and_a_path_give_the_same_pixels(tmp_path):
    (path := tmp_path / "named wrongly.JPG").write_bytes(saved(halves()))
    for part in map(encode_image, (halves(), path.read_bytes(), path)):
        assert (part.media_type, opened(part).format) == ("image/png", "PNG")
        assert opened(part).tobytes() == halves().tobytes()


LOOKS = {
    "cmyk": (saved(halves().convert("CMYK"), "jpeg"), RED, BLUE),
    "palette": (saved(halves().convert("P")), RED, BLUE),
    "bilevel": (saved(halves(0, 1, "1"), "tiff"), BLACK, WHITE),
    "webp": (saved(halves(), "webp", lossless=True), RED, BLUE),
    "bmp": (saved(halves(), "bmp"), RED, BLUE),
    "animated": (saved(halves(), "gif", save_all=True, append_images=[halves(BLUE, RED)]), RED, BLUE),
    "black ink on nothing": (saved(halves((0, 0, 0, 255), (0, 0, 0, 0), "RGBA")), BLACK, WHITE),
    "white ink on nothing": (saved(halves((255, 255, 255, 255), (0, 0, 0, 0), "RGBA")), WHITE, BLACK),
    "half transparent": (saved(halves((0, 128), (0, 0), "LA")), (127,) * 3, WHITE),
    "nothing at all": (solid((9, 9, 9, 0), (64, 32), "RGBA"), WHITE, WHITE),
    "colour key": (saved(halves(), transparency=BLUE), RED, WHITE),
    "16 bits": (saved(halves(0x4000, 0xC000, "I;16")), (64,) * 3, (191,) * 3),
    "16 bits, big-endian": (saved(halves(0x4000, 0xC000, "I;16B"), "tiff"), (64,) * 3, (191,) * 3),
    "12 bits in 16": (saved(halves(0x400, 0xC00, "I;16")), (64,) * 3, (191,) * 3),
    "floats": (saved(halves(0.25, 0.75, "F"), "tiff"), (64,) * 3, (191,) * 3),
    "signed": (halves(-1000, 3000, "I"), BLACK, WHITE),
    "broken profile": (saved(halves(), icc_profile=b"junk"), RED, BLUE),
}


@pytest.mark.parametrize(("source", "left", "right"), LOOKS.values(), ids=LOOKS.keys())
def test_it_looks_as_in_a_viewer(source, left, right):
    assert colours(source) == [*left, *right]


def test_a_colour_profile_is_applied():
    assert colours(saved(halves(), icc_profile=SWAPPED)) == [*BLUE, *RED]


@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_rotation_is_applied_once(format, orientation, tmp_path):
    undo = {2: ImageOps.mirror(halves()), 3: halves().rotate(180), 6: halves().rotate(90, expand=True)}
    stored = undo.get(orientation) or halves().rotate(-90, expand=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(path := tmp_path / f"photo.{format}", exif=exif, lossless=True)
    with Image.open(path) as callers:
        assert colours(path) == [*RED, *BLUE]
        assert colours(callers) == [*RED, *BLUE]


@pytest.mark.parametrize("max_bytes", [10**6, 20_000], ids=["png", "jpeg"])
def test_metadata_is_dropped_and_the_callers_image_keeps_it(max_bytes, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "SECRET"}
    notes = PngImagePlugin.PngInfo()
    notes.add_text("comment", "SECRET")
    noise(100).save(tmp_path / "a.jpg", exif=exif, comment="SECRET", xmp=b"SECRET")
    noise(100).save(tmp_path / "a.png", exif=exif, pnginfo=notes)
    for path in tmp_path.iterdir():
        with Image.open(path) as callers:
            for source in (path, callers):
                assert b"SECRET" not in base64.b64decode(encode_image(source, ImageLimits(max_bytes, 200, 1)).base64)
            assert "exif" in callers.info


def test_a_photo_too_large_as_png_goes_as_jpeg_at_full_size():
    part = encode_image(noise(300), ImageLimits(150_000, 2000, 1))
    assert (part.media_type, opened(part).format, opened(part).size) == ("image/jpeg", "JPEG", (300, 300))


@settings(max_examples=60)
@given(
    st.sampled_from(Image.MODES), st.integers(1, 300), st.integers(1, 300), st.integers(1000, 9000), st.integers(1, 200)
)
def test_any_image_ends_up_within_the_limits(mode, width, height, max_bytes, max_side):
    image = noise(300).crop((0, 0, width, height)) if mode in ("RGB", "RGBX") else Image.new(mode, (width, height))
    part = encode_image(image, ImageLimits(max_bytes, max_side, 1))
    assert len(base64.b64decode(part.base64)) <= max_bytes
    assert max(opened(part).size) <= min(max_side, max(width, height))


def test_shrinking_keeps_the_shape_and_thin_lines():
    stripes = Image.fromarray(np.tile(np.array([0, 255], "uint8"), (1000, 2000))).convert("P")
    image = opened(encode_image(stripes)).convert("L")
    assert image.size == (2000, 500)
    assert image.getpixel((1000, 250)) == pytest.approx(128, abs=5)


def test_the_images_of_a_request_share_its_size(monkeypatch):
    monkeypatch.setattr(encoding, "BYTES_PER_REQUEST", 900_000)
    parts = encode_images([noise(600)] * 5, DEFAULT_IMAGE_LIMITS)
    assert sum(len(base64.b64decode(part.base64)) for (part,) in parts) <= 900_000
    with pytest.raises(InputError, match="unreadable in the 45,000 bytes"):
        encode_images([noise(600)] * 20, DEFAULT_IMAGE_LIMITS)
    with pytest.raises(InputError, match="20 images at most, not 21"):
        encode_images([solid()] * 21, DEFAULT_IMAGE_LIMITS)


def test_the_strictest_limits_hold():
    assert strictest_limits(map(get_model, ["openai:a", "google:b"])) == ImageLimits(
        7_000_000, 2048, 500, ("jpeg", "png", "webp")
    )


def claiming(width, height):
    data = saved(solid())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


REFUSED = {
    "empty": (b"", "none of PNG, JPEG"),
    "pdf": (b"%PDF-1.7\n", "is a PDF. Give it .* as Document"),
    "eps": (saved(solid(), "eps"), "none of PNG, JPEG"),
    "half a png": (saved(noise(60))[:4000], "truncated"),
    "half a jpeg": (saved(noise(60), "jpeg")[:1200], "truncated"),
    "huge": (claiming(9000, 9000), "9000 x 9000"),
    "bomb": (claiming(60_000, 60_000), "decompression bomb"),
    "no pixels": (solid(size=(0, 0)), "0 x 0"),
    "infinite": (solid(float("inf"), mode="F"), "not finite"),
    "pages": (saved(solid(), "tiff", save_all=True, append_images=[solid()]), "several pages"),
}


@pytest.mark.parametrize(("source", "why"), REFUSED.values(), ids=REFUSED.keys())
def test_what_cannot_be_shown_whole_is_refused(source, why):
    with pytest.raises(InputError, match=why):
        encode_image(source)


def test_an_image_whose_file_was_closed_says_so(tmp_path):
    halves().save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(InputError, match="its file was closed"):
        encode_image(image)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.png cannot be read: No such file"):
        encode_image(tmp_path / "gone.png")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@given(
    st.sampled_from(["png", "jpeg", "gif", "webp", "tiff", "bmp"]),
    st.integers(0, 150),
    st.binary(min_size=1, max_size=2),
)
def test_damage_gives_an_image_or_an_input_error(format, place, junk):
    data = saved(noise(16), format)
    try:
        part = encode_image(data[:place] + junk + data[place + len(junk) :], ImageLimits(10**6, 16, 1))
    except InputError as error:
        assert error.message.startswith("The image")
    else:
        assert max(opened(part).size) <= 16


def test_a_png_is_sent_up_to_the_very_limit():
    png = encode_image(noise(300))
    size = len(base64.b64decode(png.base64))
    assert encode_image(noise(300), ImageLimits(size, 2000, 1)) == png
    assert base64.b64decode(encode_image(noise(300), ImageLimits(size - 1, 2000, 1)).base64).startswith(b"\xff\xd8")


ANY_FORMAT = ImageLimits(10**6, 2000, 1, ("jpeg", "png", "webp"))
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
FITTING = {
    "baseline": ("RGB", "jpeg", {}),
    "progressive": ("RGB", "jpeg", {"progressive": True}),
    "with restarts": ("RGB", "jpeg", {"restart_marker_blocks": 2}),
    "stored as RGB": ("RGB", "jpeg", {"keep_rgb": True}),
    "grey": ("L", "jpeg", {}),
    "with a second picture": ("RGB", "mpo", {"save_all": True, "append_images": [solid()]}),
    "png": ("RGB", "png", {}),
    "palette": ("P", "png", {}),
    "opaque screenshot": ("RGBA", "png", {}),
    "lossy": ("RGB", "webp", {}),
    "lossless": ("RGBA", "webp", {"lossless": True}),
}


@pytest.mark.parametrize(("mode", "format", "options"), FITTING.values(), ids=FITTING.keys())
def test_a_file_that_fits_keeps_its_pixels_and_nothing_else(mode, format, options):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "SECRET"}
    (notes := PngImagePlugin.PngInfo()).add_text("comment", "SECRET")
    image = noise(50).convert(mode)
    metadata = {"exif": exif, "comment": "SECRET", "xmp": b"SECRET", "pnginfo": notes, "icc_profile": SRGB}
    file = saved(image, format, **options, **metadata) + b"SECRET"
    part = encode_image(file, ANY_FORMAT)
    sent = base64.b64decode(part.base64)
    assert part.media_type == opened(part).get_format_mimetype() == f"image/{format.replace('mpo', 'jpeg')}"
    assert opened(part).convert("RGB").tobytes() == Image.open(io.BytesIO(file)).convert("RGB").tobytes()
    assert b"SECRET" not in sent
    assert len(sent) <= len(saved(image, format, **options))


def test_a_jpeg_loses_its_thumbnail_and_the_comments_between_its_scans():
    plain = saved(noise(50), "jpeg", progressive=True)
    jfif = b"\xff\xe0\x00\x16" + plain[6:18] + b"\x02\x01SECRET"
    last_scan = plain.rindex(b"\xff\xda")
    file = plain[:2] + jfif + plain[20:last_scan] + b"\xff\xff\xfe\x00\x08SECRET" + plain[last_scan:]
    assert base64.b64decode(encode_image(file).base64).replace(b"\xff\xff\xda", b"\xff\xda") == plain


@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
def test_a_file_is_encoded_again_if_its_metadata_says_how_it_looks(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    for metadata in ({"exif": exif}, {"icc_profile": SWAPPED}):
        part = encode_image(saved(halves(), format, lossless=True, **metadata), ANY_FORMAT)
        assert opened(part).getpixel((8, 16)) == pytest.approx(BLUE, abs=4)
        assert part.media_type == ("image/jpeg" if format == "jpeg" else "image/png")


@pytest.mark.parametrize("format", ["png", "webp"])
def test_an_animated_or_transparent_file_is_encoded_again(format):
    animated = saved(solid(RED), format, save_all=True, append_images=[solid(BLUE)], lossless=True)
    for file, colour in ((animated, RED), (saved(solid((0, 0, 0, 0), mode="RGBA"), format), WHITE)):
        image = opened(encode_image(file, ANY_FORMAT))
        assert (image.n_frames, image.getpixel((0, 0))) == (1, colour)


def test_a_jpeg_that_must_shrink_stays_one_and_webp_goes_only_where_it_is_read():
    image = opened(encode_image(saved(noise(300), "jpeg"), ImageLimits(10**6, 100, 1)))
    assert (image.format, image.size) == ("JPEG", (100, 100))
    for names, format in ((["openai:a", "google:b"], "WEBP"), (["openai:a", "ollama:b"], "PNG")):
        assert opened(encode_image(saved(solid(), "webp"), strictest_limits(map(get_model, names)))).format == format


@pytest.mark.parametrize("quality", [50, 75, 85, 95])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_jpeg_that_is_turned_is_upright_bare_and_no_larger_than_its_file(quality, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = orientation, "SECRET"
    file = saved(noise(40).resize((320, 240)), "jpeg", quality=quality, exif=exif)
    sent = base64.b64decode((part := encode_image(file)).base64)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))), int)
    assert abs(np.asarray(opened(part)) - shown).mean() < 6
    assert b"SECRET" not in sent
    assert len(sent) <= len(file)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
def test_keeping_a_file_refuses_all_the_damage_that_decoding_it_does(format):
    def pixels(file, limits):
        try:
            return opened(encode_image(file, limits)).convert("RGB").size
        except InputError:
            return None

    chance, whole = random.Random(1), saved(noise(24), format)
    for _ in range(300):
        at = chance.randrange(len(whole))
        file = (
            whole[:at] + chance.choice([b"", b"\xff", chance.randbytes(2)]) + whole[at + chance.choice([1, 2, 9999]) :]
        )
        assert pixels(file, ANY_FORMAT) == pixels(file, ImageLimits(10**6, 2000, 1, ()))


@pytest.mark.parametrize(("place", "background"), [((70, 24), (169,) * 3), ((12, 24), WHITE)], ids=["beside", "on"])
def test_white_text_by_a_dark_logo_stays_visible(place, background):
    logo = solid((0, 0, 0, 0), (128, 64), "RGBA")
    draw = ImageDraw.Draw(logo)
    draw.rectangle((4, 4, 60, 60), BLACK)
    draw.text(place, "ACME", WHITE, font_size=14)
    sent = opened(encode_image(saved(logo), ANY_FORMAT)).convert("RGB")
    assert sent.getpixel((127, 0)) == background
    assert sent.crop((*place, place[0] + 40, 40)).convert("L").entropy() > 1
