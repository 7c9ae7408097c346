"""Turns a step's chunks into the few flat arrays that the device needs. There is no mask among them."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Chunk

SHORT_TOKENS = 17  # a token and the longest draft
LONG_SPAN_TOKENS = 128


class Shape(NamedTuple):
    """All that a step's launches depend on. Steps that are padded to one shape can replay one graph."""

    tokens: int
    rows: int  # of logits
    short_spans: int
    width: int  # of the short spans
    long_spans: int
    is_decode: bool  # every chunk is one token, and none reads what another writes

    @classmethod
    def of(cls, chunks: Sequence[Chunk], windows: Sequence[int | None]) -> "Shape":
        lengths = [len(chunk.token_ids) for chunk in chunks]
        short = [length for length in lengths if length <= SHORT_TOKENS]
        return cls(
            tokens=sum(lengths),
            rows=max(1, sum(chunk.num_logits for chunk in chunks)),
            short_spans=len(short),
            width=max(short, default=0),
            long_spans=sum(-(-length // LONG_SPAN_TOKENS) for length in lengths if length > SHORT_TOKENS),
            is_decode=max(lengths) == 1 and not _shares_new_block(chunks, windows),
        )

    @classmethod
    def for_decoding(cls, num_sequences: int) -> "Shape":
        return cls(num_sequences, num_sequences, num_sequences, 1, 0, True)

    @classmethod
    def for_any(cls, num_tokens: int, num_sequences: int, num_rows: int) -> "Shape":
        """Holds every step within these limits."""
        num_long = min(num_tokens // (SHORT_TOKENS + 1), num_sequences + num_tokens // LONG_SPAN_TOKENS)
        width = min(num_tokens, SHORT_TOKENS)
        return cls(
            num_tokens, min(num_tokens, num_rows), min(num_tokens, num_sequences), width, num_long, False
        )

    def holds(self, other: "Shape") -> bool:
        has_room = all(own >= needed for own, needed in zip(self[:-1], other[:-1], strict=True))
        return has_room and (other.is_decode or not self.is_decode)


def _shares_new_block(chunks: Sequence[Chunk], windows: Sequence[int | None]) -> bool:
    """Whether one of these single tokens completes a block that another chunk has as its prefix."""
    for chunk in chunks:
        place, offset = divmod(chunk.start, BLOCK_SIZE)
        if offset == BLOCK_SIZE - 1 and chunk.token_ids[0] >= 0:  # a placeholder's block is not on offer yet
            readers = [other for other in chunks if other.start > chunk.start]
            if any(
                other.table(each)[place] == chunk.table(each)[place] for other in readers for each in windows
            ):
                return True
    return False


def lay_out_tokens(chunks: Sequence[Chunk], shape: Shape) -> list[np.ndarray]:
    """The token ids, their positions, which are in long sequences, and the rows that need logits."""
    token_ids, positions = np.zeros((2, shape.tokens), np.int64)
    is_long, logit_rows = np.zeros(shape.tokens, bool), np.zeros(shape.rows, np.int64)
    if chunks:
        lengths, counts = np.array([(len(chunk.token_ids), chunk.num_logits) for chunk in chunks]).T
        total = lengths.sum()
        token_ids[:total] = np.fromiter(
            chain.from_iterable(chunk.token_ids for chunk in chunks), np.int64, total
        )
        positions[:total] = _join_ranges(np.array([chunk.start + chunk.shift for chunk in chunks]), lengths)
        is_long[:total] = np.repeat([chunk.is_long for chunk in chunks], lengths)
        logit_rows[: counts.sum()] = _join_ranges(lengths.cumsum() - counts, counts)
    return [token_ids, positions, is_long, logit_rows]


def lay_out_blocks(chunks: Sequence[Chunk], shape: Shape, windows: Sequence[int | None]) -> list[np.ndarray]:
    """For each window the new tokens' slots, the short spans and the long spans, and then all block tables.

    Only the tables' size depends on more than the shape, which is why they come last.
    """
    lengths = np.array([len(chunk.token_ids) for chunk in chunks], np.int64)
    positions = _join_ranges(np.array([chunk.start for chunk in chunks], np.int64), lengths)
    arrays, tables = [], array("i", [0])
    for window in windows:
        origins, short, long, row = [], [], [], 0
        for chunk in chunks:
            length = len(chunk.token_ids)
            first = max(0, chunk.start - window + 1) // BLOCK_SIZE if window else 0
            origins.append(origin := len(tables) - first)
            tables.fromlist(chunk.table(window)[first : (chunk.start + length - 1) // BLOCK_SIZE + 1])
            if length <= SHORT_TOKENS:
                short.append((row, length, chunk.start, origin))
            else:
                for done in range(0, length, LONG_SPAN_TOKENS):
                    long.append(
                        (row + done, min(length - done, LONG_SPAN_TOKENS), chunk.start + done, origin)
                    )
            row += length
        long.reverse()  # the last spans have the most to read, so they should start first
        for index in range(len(short), shape.short_spans):
            short.append((index, 1, -1, 0) if shape.is_decode else (0, 0, 0, 0))
        long += [(0, 0, 0, 0)] * (shape.long_spans - len(long))
        slots = np.full(shape.tokens, -1, np.int32)
        places = np.repeat(np.array(origins, np.int64), lengths) + positions // BLOCK_SIZE
        slots[:row] = np.frombuffer(tables, np.int32)[places] * BLOCK_SIZE + positions % BLOCK_SIZE
        arrays += [slots, np.array(short, np.int32).reshape(-1, 4), np.array(long, np.int32).reshape(-1, 4)]
    return [*arrays, np.frombuffer(tables, np.int32)]


def _join_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
