"""An image file to the upright RGB picture that a person would see in it."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageChops, ImageFilter, ImageOps, UnidentifiedImageError

from stopline.deployments.messages.errors import one_line

Size = tuple[int, int]

# Pillow reads many more, some by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Many processors scale the shorter side up to a fixed size, so a thin line would become huge.
MAX_ASPECT_RATIO = 200
LARGE_PIXELS = 2**24  # more than most photos have
_MIN_KEPT_PIXELS = 2**22
_MAX_PIXELS_PER_TOKEN = 64**2  # SmolVLM's, which is among the coarsest

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHUNK_HEAD = struct.Struct(">I4s")
_SHOWN_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_EXIF_AS_TEXT = b"Raw profile type exif\0"  # ImageMagick's way

_LIGHT, _DARK = slice(216, 256), slice(0, 64)  # greys that are lost on white, and on black
_MAX_LOST_SHARE = 0.05


class BadImage(ValueError):
    """The message goes on from "the image"."""


def read_header(data: bytes, max_pixels: int | None = None) -> Size:
    """The size, perhaps on its side. No pixel is read."""
    with _opened(data, max_pixels) as picture:
        return picture.size


def measure(data: bytes, max_pixels: int | None = None) -> Size:
    """The upright size. Fails as `decode` would, since it reads every pixel too."""
    with _opened(data, max_pixels) as picture:
        _load_upright(picture)
        _to_colour(picture.crop((0, 0, 1, 1)))
        return picture.size


def decode(data: bytes, num_tokens: int | None = None) -> Image.Image:
    """Of several frames, the first. A large picture is shrunk to what `num_tokens` can hold of it."""
    with _opened(data, None) as picture:
        _load_upright(picture)
        factor = _choose_reduction(picture.width * picture.height, num_tokens) if num_tokens else 1
        coloured = _to_colour(picture)
        return _flatten(coloured.reduce(factor) if factor > 1 else coloured)


def _choose_reduction(num_pixels: int, num_tokens: int) -> int:
    """A processor would shrink it further, but takes seconds for that, while other pictures wait."""
    enough = max(_MIN_KEPT_PIXELS, num_tokens * _MAX_PIXELS_PER_TOKEN)
    return math.isqrt(num_pixels // enough) if num_pixels > LARGE_PIXELS else 1


@contextmanager
def _opened(data: bytes, max_pixels: int | None) -> Iterator[Image.Image]:
    try:
        Image.init()
        file = io.BytesIO(_without_png_metadata(data))
        picture = Image.open(file, formats=[each for each in _FORMATS if each in Image.OPEN])
        _check_size(*picture.size, max_pixels)
        yield picture
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has more than {max_pixels} pixels (max_image_pixels)") from None
    except Exception as error:  # decoders fail in many ways
        raise BadImage(f"is damaged: {one_line(error)}") from None


def _without_png_metadata(data: bytes) -> bytes:
    """Pillow unpacks texts and profiles, and refuses the whole file if one is large or damaged."""
    if not data.startswith(_PNG_SIGNATURE):
        return data
    kept, start = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while (content := start + _PNG_CHUNK_HEAD.size) <= len(data):
        length, kind = _PNG_CHUNK_HEAD.unpack_from(data, start)
        end = content + length + 4  # with its checksum
        if kind in _SHOWN_CHUNKS or data.startswith(_EXIF_AS_TEXT, content):
            kept.append(data[start:end])
        start = end
    return b"".join(kept)


def _check_size(width: int, height: int, max_pixels: int | None) -> None:
    if max_pixels is not None and width * height > max_pixels:
        raise BadImage(f"has {width} x {height} pixels, which is more than {max_pixels} (max_image_pixels)")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadImage(f"has {width} x {height} pixels: one side may be {MAX_ASPECT_RATIO} times the other")


def _load_upright(picture: Image.Image) -> None:
    picture.load()
    with suppress(Exception):  # viewers show a picture whose EXIF data is broken, too
        ImageOps.exif_transpose(picture, in_place=True)


def _to_colour(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _narrow(picture)
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)


def _flatten(picture: Image.Image) -> Image.Image:
    if picture.mode == "RGB":
        return picture
    flat = Image.new("RGB", picture.size, _choose_background(picture))
    flat.paste(picture, mask=picture)
    return flat


def _choose_background(picture: Image.Image) -> str:
    """White, unless shapes would melt into it, as the letters of a logo for dark pages do."""
    alpha = picture.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return "white"
    greys, shown = picture.convert("L"), alpha.point(lambda value: 255 * (value >= 32))
    near_clear = alpha.filter(ImageFilter.BoxBlur(1)).point(lambda value: 255 * (value < 240))
    if not _is_lost(greys, ImageChops.darker(shown, near_clear), _LIGHT):
        return "white"
    return "grey" if _is_lost(greys, shown, _DARK) else "black"


def _is_lost(greys: Image.Image, where: Image.Image, tones: slice) -> bool:
    counts = greys.histogram(where)
    return sum(counts[tones]) > _MAX_LOST_SHARE * sum(counts)


def _narrow(picture: Image.Image) -> Image.Image:
    """Greys of more than 8 bits, which Pillow's own conversion clips. Only 16-bit files say what white is."""
    values = np.nan_to_num(np.asarray(picture, dtype=np.float32), posinf=0)
    white, brightest = 2**16 - 1, values.max()
    if not picture.mode.startswith("I;16") and picture.format != "PNG":
        white = next((each for each in (1, 255, white) if brightest <= 1.5 * each), brightest)
    greys = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if (transparent := picture.info.get("transparency")) is not None:
        greys.putalpha(Image.fromarray(values != transparent))
    return greys
