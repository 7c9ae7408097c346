"""The text that stands for a picture, from its size alone and where possible without any pixels."""

from bisect import bisect_left
from collections.abc import Callable

from PIL import Image

from stopline.deployments.model.images.decoding import BadImage, Size
from stopline.deployments.model.images.processor import ImageTextProcessor

Expand = Callable[[Size], str]  # raises `BadImage`

_TRIAL_WIDTH = 600
_ODD_SIZES = ((2000, 640), (48, 64), (500, 500))


def expand_blank(processor: ImageTextProcessor, size: Size) -> str:
    """Right for every processor, and as slow as processing a picture."""
    return processor.expand(Image.new("RGB", size, "white"))


def find_arithmetic(processor: ImageTextProcessor) -> Expand | None:
    """A rule that agrees with the processor on trial pictures. The engine checks it on every real one."""
    try:
        if processor.counts_patches:
            sizes = (*_find_step(processor.expand_size), (48, 200))
            agrees = all(processor.expand_size(size) == expand_blank(processor, size) for size in sizes)
            return processor.expand_size if agrees else None
        text, *others = {expand_blank(processor, size) for size in _ODD_SIZES}
    except BadImage:
        return None
    return None if others else lambda size: text


def _find_step(expand: Expand) -> list[Size]:
    """Two sizes a pixel apart whose texts differ, which is where a wrong rule shows."""
    sizes = [(_TRIAL_WIDTH, height) for height in range(_TRIAL_WIDTH // 8, _TRIAL_WIDTH)]
    lowest = expand(sizes[0])
    place = bisect_left(sizes, True, key=lambda size: expand(size) != lowest)
    return sizes[place - 1 : place + 1]
