"""A block as it travels: one row of bytes. A rank's row has, for each tensor, each of the rank's heads."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

Rows = np.ndarray  # [blocks, bytes]


class ImmovableError(Exception):
    """Says why a model's blocks are not all that another group would need."""


class RowPart(NamedTuple):
    """A rank's share of one tensor, such as a layer's keys."""

    first_head: int
    num_heads: int
    head_bytes: int  # in one block


Layout = dict[int, list[RowPart]]  # for each pool, which is named by its layers' window, or 0


class BlockMemory(Protocol):
    """A rank's KV cache. Any thread may read or write it, beside the steps."""

    layout: Layout
    kind: str  # all but the heads that two caches must have in common

    def read(self, pool: int, blocks: list[int]) -> Rows: ...

    def write(self, pool: int, blocks: list[int], rows: Rows) -> None: ...


class ByteRange(NamedTuple):
    """Bytes that go from a lender's row to a borrower's."""

    source: int
    target: int
    size: int


def count_row_bytes(parts: Sequence[RowPart]) -> int:
    return sum(part.num_heads * part.head_bytes for part in parts)


def plan_ranges(
    own: Sequence[RowPart], lenders: Sequence[Sequence[RowPart]], rank: int
) -> dict[int, list[ByteRange]]:
    """What a rank takes from each of the lender's ranks, however many either group has."""
    order = [(rank + step) % len(lenders) for step in range(len(lenders))]  # copies of a head share the load
    ranges: dict[int, list[ByteRange]] = {}
    offsets, target = [0] * len(lenders), 0
    for place, (first, count, size) in enumerate(own):
        theirs = [parts[place] for parts in lenders]
        for head in range(first, first + count):
            holder = next(
                each for each in order if 0 <= head - theirs[each].first_head < theirs[each].num_heads
            )
            source = offsets[holder] + (head - theirs[holder].first_head) * size
            _append(ranges.setdefault(holder, []), ByteRange(source, target, size))
            target += size
        offsets = [offset + part.num_heads * size for offset, part in zip(offsets, theirs, strict=True)]
    return ranges


def _append(ranges: list[ByteRange], each: ByteRange) -> None:
    """Joins neighbours, so that between groups of one size a row is one range."""
    if (
        ranges
        and (last := ranges[-1]).source + last.size == each.source
        and last.target + last.size == each.target
    ):
        ranges[-1] = last._replace(size=last.size + each.size)
    else:
        ranges.append(each)
