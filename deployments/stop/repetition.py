"""Ends an answer that has fallen into a loop."""

from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from stopline.deployments.stop.base import FlatCriterion, Piece, Stop

# Tables, lists of zeros and rules of dashes repeat a few tokens many times, but not for this long.
_DEFAULT_REPEATS = 5
_DEFAULT_MIN_SPAN = 128
_BEYOND_ANY_ANSWER = 2**31


@lru_cache(maxsize=16)
def _runs_needed(repeats: int, min_span: int, max_block: int) -> np.ndarray:
    """For each block size, how many tokens in a row must equal the one a block earlier."""
    blocks = np.arange(1, max_block + 1)
    spans = np.maximum(blocks * min(repeats, _BEYOND_ANY_ANSWER), min(min_span, _BEYOND_ANY_ANSWER))
    return spans - blocks


class Repetition(FlatCriterion):
    """Stops once a block of at most `max_block` tokens has come `repeats` times in a row.

    The repeats must also cover `min_span` tokens, which is 0 when `repeats` is given. All block sizes are
    followed at once, in arrays, so that no choice of tokens makes a step slow for other requests.
    """

    def __init__(
        self,
        repeats: Annotated[int, Field(ge=2)] | None = None,
        min_span: Annotated[int, Field(ge=0)] | None = None,
        max_block: Annotated[int, Field(ge=1, le=2048)] = 512,
    ) -> None:
        if min_span is None:
            min_span = 0 if repeats else _DEFAULT_MIN_SPAN
        self._needed = _runs_needed(repeats or _DEFAULT_REPEATS, min_span, max_block)
        self._recent_ids = self._runs = np.empty(0, np.int32)  # by block size, so the latest id is first

    def feed(self, piece: Piece) -> Stop | None:
        size = len(self._recent_ids)
        runs = (self._runs + 1) * (self._recent_ids == piece.token_id)
        is_looping = np.count_nonzero(runs >= self._needed[:size])
        if size < len(self._needed):
            runs = np.append(runs, np.int32(0))
        recent_ids = np.empty_like(runs)
        recent_ids[0], recent_ids[1:] = piece.token_id, self._recent_ids[: len(runs) - 1]
        self._recent_ids, self._runs = recent_ids, runs
        return Stop(finish_reason="length") if is_looping else None
