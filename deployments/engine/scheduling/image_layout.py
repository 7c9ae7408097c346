"""Where a sequence's pictures lie, as the scheduler needs to know it. It handles no tensors."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from stopline.deployments.engine.scheduling.batch import ImageRows
from stopline.deployments.messages import PromptImage


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """What the model made of a picture. Places and positions count from its first token."""

    length: int
    slots: list[int]  # the places that take features; tiles may have text between them
    features: bytes  # a row for each slot
    runs: list[tuple[int, int]]  # ranges of places whose tokens see each other in both directions
    positions: list[list[int]]  # on each rotary axis, if there are several
    shift: int  # what it adds to the positions of all later tokens


class ImageLayout:
    def __init__(self, images: Sequence[PromptImage] = (), encoded: Sequence[EncodedImage] = ()) -> None:
        self._images = images
        self._encoded = encoded
        self._ends = [image.offset + image.length for image in images]
        self._shifts = [0, *accumulate(each.shift for each in encoded)]

    def name(self, start: int, end: int) -> bytes:
        """What these tokens hold besides their ids."""
        return b"".join(self._images[index].digest for index in self._overlapping(start, end))

    def fit(self, start: int, end: int) -> int:
        """Where a chunk can end: before a run that it would split, or after one that it begins with."""
        for index in self._overlapping(end - 1, end):
            offset = self._images[index].offset
            for first, last in self._encoded[index].runs:
                if offset + first < end < offset + last:
                    return offset + first if offset + first > start else offset + last
        return end

    def shift(self, start: int) -> int:
        """From the pictures that end before this token."""
        return self._shifts[bisect_right(self._ends, start)]

    def rows(self, start: int, end: int) -> list[ImageRows]:
        return [self._cut(index, start, end) for index in self._overlapping(start, end)]

    def _cut(self, index: int, start: int, end: int) -> ImageRows:
        offset, encoded = self._images[index].offset, self._encoded[index]
        low, high = max(start - offset, 0), min(end - offset, encoded.length)
        first, last = bisect_left(encoded.slots, low), bisect_left(encoded.slots, high)
        row_bytes, to_chunk = len(encoded.features) // len(encoded.slots), offset - start
        return ImageRows(
            start=low + to_chunk,
            end=high + to_chunk,
            slots=[slot + to_chunk for slot in encoded.slots[first:last]],
            features=encoded.features[first * row_bytes : last * row_bytes],
            runs=[(max(a, low) + to_chunk, b + to_chunk) for a, b in encoded.runs if a < high and b > low],
            positions=[
                [offset + self._shifts[index] + each for each in axis[low:high]] for axis in encoded.positions
            ],
            shift=encoded.shift,
        )

    def _overlapping(self, start: int, end: int) -> Iterator[int]:
        index = bisect_right(self._ends, start)
        while index < len(self._images) and self._images[index].offset < end:
            yield index
            index += 1


class _NoImages(ImageLayout):
    """The same answers at less cost, since the scheduler asks for every sequence in every step."""

    def fit(self, start: int, end: int) -> int:
        return end

    def shift(self, start: int) -> int:
        return 0

    def rows(self, start: int, end: int) -> list[ImageRows]:
        return []


NO_IMAGES: ImageLayout = _NoImages()
