import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, PngImagePlugin

from stopline.deployments.model.images.decoding import BadImage, decode, measure
from tests.support.image_models import as_file, noise

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)
SIZE = (8, 8)


def palette():
    picture = Image.new("P", SIZE, 1)
    picture.putpalette([0, 0, 0, *RED])
    return picture


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (as_file(Image.new("RGBA", SIZE, (0, 0, 0, 0))), WHITE),
        (as_file(Image.new("RGBA", SIZE, (0, 0, 0, 127)), "WEBP", lossless=True), GREY),
        (as_file(Image.new("LA", SIZE, (0, 0))), WHITE),
        (as_file(Image.new("RGB", SIZE, RED), transparency=RED), WHITE),
        (as_file(Image.new("L", SIZE, 128), "JPEG"), GREY),
        (as_file(Image.new("1", SIZE, 1), "BMP"), WHITE),
        (as_file(palette()), RED),
        (as_file(palette(), transparency=1), WHITE),
        (as_file(Image.new("CMYK", SIZE, (0, 255, 255, 0)), "JPEG"), RED),
        (as_file(Image.fromarray(np.full(SIZE, 128 * 257, np.uint16))), GREY),
        (as_file(Image.fromarray(np.full(SIZE, 7, np.uint16)), transparency=7), WHITE),
        (as_file(Image.fromarray(np.full(SIZE, 0.5, np.float32)), "TIFF"), GREY),
        (as_file(Image.new("F", SIZE, 128), "TIFF"), GREY),
        (as_file(Image.new("I", SIZE, 128), "TIFF"), GREY),
        (as_file(Image.new("I;16B", SIZE, 128 * 257), "TIFF"), GREY),
        (as_file(Image.new("LAB", SIZE, (137, 128, 128)), "TIFF"), GREY),
        (as_file(Image.new("YCbCr", SIZE, GREY), "TIFF"), GREY),
        (as_file(Image.new("RGB", SIZE, RED), "MPO", save_all=True, append_images=[noise(0)]), RED),
        (as_file(Image.new("RGB", SIZE, RED), save_all=True, append_images=[noise(0, *SIZE)]), RED),
        (as_file(Image.new("RGB", SIZE, RED)) + b"and what a download left behind", RED),
        (
            as_file(
                Image.new("RGB", SIZE, RED), "GIF", save_all=True, append_images=[Image.new("RGB", SIZE)]
            ),
            RED,
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_every_mode_becomes_what_a_viewer_shows(data, colour):
    picture = decode(data)
    assert picture.mode == "RGB" and picture.getpixel((3, 3)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_turns_a_picture_upright(orientation, stored, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = as_file(noise(0).transpose(Image.Transpose[stored]), kind, exif=exif, lossless=True)
    assert np.array_equal(decode(data), noise(0)) and measure(data) == noise(0).size


@pytest.mark.parametrize(
    ("inks", "background"),
    [
        (["black"], WHITE),
        (["red", "blue"], WHITE),
        (["white"], (0, 0, 0)),
        (["#ffffff60"], (0, 0, 0)),
        (["yellow", "red"], (0, 0, 0)),
        (["white", "black"], GREY),
    ],
)
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_what_is_drawn_on_a_clear_ground_stays_visible(inks, background, kind):
    logo = Image.new("RGBA", (64, 32))
    for place, ink in enumerate(inks):
        ImageDraw.Draw(logo).rectangle((8 + 24 * place, 8, 24 + 24 * place, 24), ink)
    assert decode(as_file(logo, kind, lossless=True)).getpixel((0, 0)) == background


def test_white_inside_a_dark_outline_keeps_the_white_ground():
    logo = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(logo).ellipse((4, 4, 28, 28), "white", "black", 3)
    assert decode(as_file(logo)).getpixel((0, 0)) == WHITE


def test_large_or_damaged_png_metadata_is_passed_over():
    texts = PngImagePlugin.PngInfo()
    texts.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    texts.add_text("Comment", "as written")
    data = as_file(noise(0), pnginfo=texts, icc_profile=bytes(2**21)).replace(b"as written", b"as damaged")
    assert np.array_equal(decode(data), noise(0))


def test_broken_exif_is_passed_over():
    assert decode(as_file(noise(0), "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")).size == noise(0).size


@pytest.mark.parametrize(
    ("side", "num_tokens", "kept"),
    [(4096, 64, 4096), (4200, 64, 2100), (4200, 2000, 4200), (4200, None, 4200)],
)
def test_only_a_large_picture_is_shrunk_and_only_to_what_its_tokens_hold(side, num_tokens, kept):
    picture = decode(as_file(Image.new("1", (side, side), 1)), num_tokens)
    assert (picture.size, picture.getpixel((0, 0))) == ((kept, kept), WHITE)


def header_only(width, height):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is not a PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not a PNG"),
        (as_file(noise(0), "EPS"), "is not a PNG"),
        (as_file(noise(0))[:-200], "is damaged"),
        (header_only(2000, 2000), "2000 x 2000 pixels.*max_image_pixels"),
        (header_only(10**5, 10**5), "max_image_pixels"),
        (header_only(1, 5000), "200 times the other"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_refusals(data, problem):
    with pytest.raises(BadImage, match=problem):
        measure(data, max_pixels=10**6)
