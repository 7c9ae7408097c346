"""Finds tokens by their bytes without scanning the vocabulary."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

_NOT_TEXT = b"\xff"  # never occurs in UTF-8, and sorts after every byte that does
_KEY_SIZE = 8


class PieceIndex:
    """Every text that it is asked about must be UTF-8, or a part of some."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        order = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._sorted_pieces = [pieces[token_id] for token_id in order]
        self._sorted_ids = np.array(order, np.int64)

        # A suffix array over the pieces laid end to end, sorted by each suffix's first `_KEY_SIZE` bytes.
        text = _NOT_TEXT.join(pieces) + _NOT_TEXT * _KEY_SIZE
        owners = np.arange(len(pieces), dtype=np.int32).repeat([len(piece) + 1 for piece in pieces])
        keys = np.ndarray(len(owners), ">u8", text, strides=(1,)).astype(np.uint64)
        suffixes = keys.argsort()
        self._keys, self._owners = keys[suffixes], owners[suffixes]

    def spelling(self, text: bytes) -> list[int]:
        pieces = self._sorted_pieces
        return self._sorted_ids[bisect_left(pieces, text) : bisect_right(pieces, text)].tolist()

    def containing(self, text: bytes) -> list[int]:
        first, last = (
            np.uint64(int.from_bytes(text[:_KEY_SIZE].ljust(_KEY_SIZE, filler), "big"))
            for filler in (b"\x00", b"\xff")
        )
        owners = self._owners[self._keys.searchsorted(first) : self._keys.searchsorted(last, "right")]
        return [token_id for token_id in np.unique(owners).tolist() if text in self._pieces[token_id]]

    def completing(self, beginning: bytes, words: Sequence[bytes]) -> list[np.ndarray]:
        """Groups of ids whose pieces, written after `beginning`, complete one of the sorted `words`.

        Words and pieces take turns to skip ahead in each other's order, so misses cost little.
        """
        pieces, groups = self._sorted_pieces, []
        place = bisect_left(words, beginning + b"\x00")
        while place < len(words) and words[place].startswith(beginning):
            rest = words[place][len(beginning) :]
            first = bisect_left(pieces, rest)
            if first == len(pieces):
                break
            piece = pieces[first]
            if piece.startswith(rest):
                last = bisect_left(pieces, rest[:-1] + bytes([rest[-1] + 1]), first)
                groups.append(self._sorted_ids[first:last])
                skip_to = rest + _NOT_TEXT
            else:
                num_shared = next(i for i, (a, b) in enumerate(zip(piece, rest, strict=False)) if a != b)
                skip_to = piece[: num_shared + 1]
            place = bisect_left(words, beginning + skip_to, place)
        return groups
