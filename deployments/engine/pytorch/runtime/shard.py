"""A rank's part of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """A rank's indices along one dimension of a tensor."""

    parts: tuple[range, ...]
    full_size: int

    @staticmethod
    def whole(size: int) -> "Shard":
        return Shard((range(size),), size)

    @staticmethod
    def share(count: int, width: int, rank: int, num_ranks: int) -> "Shard":
        """Of `count` units. The spare ones go to the last ranks, since rank 0 also schedules and samples."""
        first, last = (count * index // num_ranks for index in (rank, rank + 1))
        return Shard((range(first * width, last * width),), count * width)

    @staticmethod
    def join(segments: Sequence["Shard"]) -> "Shard":
        """Along a dimension that lays the segments end to end."""
        parts: list[range] = []
        offset = 0
        for segment in segments:
            parts += (range(offset + part.start, offset + part.stop) for part in segment.parts)
            offset += segment.full_size
        return Shard(tuple(parts), offset)

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def take(self, tensor: Tensor, dim: int) -> Tensor:
        parts = [tensor.narrow(dim, part.start, len(part)) for part in self.parts]
        return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
