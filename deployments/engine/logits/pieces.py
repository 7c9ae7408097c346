"""Finds tokens by their bytes without scanning the vocabulary."""

from collections.abc import Sequence

import numpy as np

# Neither byte occurs in UTF-8, so no search for text can match them.
_BOUNDARY, _NOT_BOUNDARY = b"\xff", b"\xfe"
_KEY_SIZE = 8


class PieceIndex:
    """A suffix array over all pieces laid end to end, sorted by each suffix's first `_KEY_SIZE` bytes."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.longest = max(map(len, pieces))
        text = b"".join(_BOUNDARY + piece.replace(_BOUNDARY, _NOT_BOUNDARY) for piece in pieces)
        padded = text + _BOUNDARY * _KEY_SIZE
        keys = np.ndarray(len(text), ">u8", padded, strides=(1,)).astype(np.uint64)
        self._bytes = np.frombuffer(padded, np.uint8)
        self._offsets = keys.argsort().astype(np.int32)
        self._keys = keys[self._offsets]
        self._token_starts = np.flatnonzero(self._bytes == _BOUNDARY[0]).astype(np.int32)

    def containing(self, text: bytes) -> np.ndarray:
        """Ids of the pieces that hold `text`, once for each place where they do."""
        first, last = (
            np.uint64(int.from_bytes(text[:_KEY_SIZE].ljust(_KEY_SIZE, filler), "big"))
            for filler in (b"\x00", b"\xff")
        )
        offsets = self._offsets[self._keys.searchsorted(first) : self._keys.searchsorted(last, "right")]
        for place in range(_KEY_SIZE, len(text)):
            if not len(offsets):
                break
            offsets = offsets[self._bytes[offsets + place] == text[place]]
        return self._token_starts.searchsorted(offsets, "right") - 1

    def starting_with(self, text: bytes) -> np.ndarray:
        return self.containing(_BOUNDARY + text)
