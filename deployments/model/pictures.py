"""An image file to the upright RGB picture that a person would see in it."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stopline.deployments.errors import one_line

# Pillow reads many more, some by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Many processors scale the shorter side up to a fixed size, so a thin line would become huge.
MAX_ASPECT_RATIO = 200
_BACKGROUND = "white"


class BadImage(Exception):
    """The message goes on from "the image"."""


def decode(data: bytes, max_pixels: int | None = None) -> Image.Image:
    """Of several frames, the first. The size is checked from the header, before any pixel is read."""
    try:
        Image.init()
        picture = Image.open(io.BytesIO(data), formats=[each for each in _FORMATS if each in Image.OPEN])
        _check_size(*picture.size, max_pixels)
        picture.load()
        return _flatten(_turn_upright(picture))
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has more than {max_pixels} pixels (max_image_pixels)") from None
    except Exception as error:  # decoders fail in many ways
        raise BadImage(f"is damaged: {one_line(error)}") from None


def _check_size(width: int, height: int, max_pixels: int | None) -> None:
    if max_pixels is not None and width * height > max_pixels:
        raise BadImage(f"has {width} x {height} pixels, which is more than {max_pixels} (max_image_pixels)")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadImage(f"has {width} x {height} pixels: one side may be {MAX_ASPECT_RATIO} times the other")


def _turn_upright(picture: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(picture, in_place=True)
    except Exception:  # viewers show a picture whose EXIF data is broken, too
        return picture
    return picture


def _flatten(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _narrow(picture)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    background = Image.new("RGBA", picture.size, _BACKGROUND)
    return Image.alpha_composite(background, picture.convert("RGBA")).convert("RGB")


def _narrow(picture: Image.Image) -> Image.Image:
    """Greys of more than 8 bits, which Pillow's own conversion clips to white."""
    values = np.asarray(picture, dtype=np.float32)
    white = 1.0 if picture.mode == "F" else 2**16 - 1
    greys = (np.nan_to_num(values).clip(0, white) * (255 / white)).round().astype(np.uint8)
    if (transparent := picture.info.get("transparency")) is not None:
        greys[values == transparent] = 255
    return Image.fromarray(greys)
