"""Sets GPU memory aside for the tower. It runs beside the steps, which must never find none."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image

from stopline.deployments.engine.pytorch.images.encoder import ImageEncoder
from stopline.deployments.messages.errors import StartupError

logger = logging.getLogger(__name__)

_MOST_PIXELS = 2**24  # processors scale down to this or less
_FEWEST_PIXELS = 2**12
_ASPECT_RATIOS = (1, 4 / 3, 3)  # a processor that cuts tiles may make the most of any
_MARGIN = 1.25  # for other shapes


def reserve_memory(encoder: ImageEncoder, max_seq_len: int, most_bytes: int) -> int:
    """What the largest picture takes. If that is over `most_bytes`, the encoder gets a `max_length`."""
    num_pixels, is_limited = float(_MOST_PIXELS), False
    while num_pixels >= _FEWEST_PIXELS:
        shapes = [encoder.process(_make_picture(num_pixels, each)) for each in _ASPECT_RATIOS]
        inputs = max((each for each in shapes if _count(each) <= max_seq_len), key=_count, default=None)
        if inputs is None:  # no prompt could hold them
            num_pixels *= 0.9 * max_seq_len / min(map(_count, shapes))
            continue
        if (num_bytes := _MARGIN * _measure(encoder, inputs)) <= most_bytes:
            if is_limited:
                encoder.max_length = _count(inputs)
                logger.warning("The GPU has room for images of up to %d tokens.", encoder.max_length)
            return int(num_bytes)
        num_pixels, is_limited = num_pixels / 2, True
    raise StartupError(
        "even a small one needs more of the GPU's memory than the KV cache leaves (kv_cache_fraction), "
        "or more tokens than max_seq_len."
    )


def _make_picture(num_pixels: float, aspect_ratio: float) -> Image.Image:
    height = math.sqrt(num_pixels / aspect_ratio)
    return Image.new("RGB", (round(height * aspect_ratio), round(height)))


def _count(inputs: Mapping[str, Any]) -> int:
    return inputs["input_ids"].shape[1]


def _measure(encoder: ImageEncoder, inputs: Mapping[str, Any]) -> float:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    try:
        encoder.encode(inputs)
        peak = torch.cuda.max_memory_reserved() - before
    except torch.OutOfMemoryError:
        return math.inf
    torch.cuda.empty_cache()
    return peak
