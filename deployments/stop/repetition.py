"""Ends an answer that has fallen into a loop."""

import copy
from typing import Annotated

from pydantic import Field

from deployments.stop.base import Criterion, Piece, Stop

# Tables, lists of zeros and rules of dashes repeat a few tokens many times, but not for this long.
_DEFAULT_REPEATS = 5
_DEFAULT_MIN_SPAN = 128


class Repetition(Criterion):
    """Stops once a block of at most `max_block` tokens has come `repeats` times in a row.

    The repeats must also cover `min_span` tokens, which is 0 when `repeats` is given.
    """

    def __init__(
        self,
        repeats: Annotated[int, Field(ge=2)] | None = None,
        min_span: Annotated[int, Field(ge=0)] | None = None,
        max_block: Annotated[int, Field(ge=1, le=2048)] = 512,
    ) -> None:
        if min_span is None:
            min_span = 0 if repeats else _DEFAULT_MIN_SPAN
        self._repeats = repeats or _DEFAULT_REPEATS
        self._min_span = min_span
        self._max_block = max_block
        self._position = 0
        self._seen_at: dict[int, list[int]] = {}  # each id's recent positions; a list is never edited
        self._spans: dict[
            int, int
        ] = {}  # for each block size, how many of the latest tokens have that period

    def feed(self, piece: Piece) -> Stop | None:
        self._position = position = self._position + 1
        oldest = position - self._max_block
        recent = [seen for seen in self._seen_at.get(piece.token_id, ()) if seen >= oldest]
        self._seen_at[piece.token_id] = [*recent, position]
        spans, looping = {}, False
        for seen in recent:
            block = position - seen
            spans[block] = span = self._spans.get(block, block) + 1
            if span >= block * self._repeats and span >= self._min_span:
                looping = True
        self._spans = spans
        return Stop(finish_reason="length") if looping else None

    def fork(self) -> Criterion:
        twin = copy.copy(self)
        oldest = self._position - self._max_block
        twin._seen_at = {token_id: seen for token_id, seen in self._seen_at.items() if seen[-1] > oldest}
        return twin
