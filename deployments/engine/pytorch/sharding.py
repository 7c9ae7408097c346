"""Which part of the model a rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from stopline.deployments.engine.pytorch.architectures import Axis
from stopline.deployments.engine.pytorch.blueprint import Blueprint


@dataclass(frozen=True)
class Cut:
    """A rank's indices along one dimension of a tensor."""

    parts: tuple[range, ...]
    full_size: int

    @staticmethod
    def whole(size: int) -> "Cut":
        return Cut((range(size),), size)

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


class Shard:
    """A run of key-value heads with their query heads, and like shares of the MLP and the vocabulary.

    Shares may be uneven. The spare ones go to the last ranks, since rank 0 also schedules and samples.
    """

    def __init__(self, blueprint: Blueprint, rank: int, num_ranks: int) -> None:
        def share(count: int, width: int = 1, rank: int = rank) -> Cut:
            first, last = (count * index // num_ranks for index in (rank, rank + 1))
            return Cut((range(first * width, last * width),), count * width)

        group_size = blueprint.num_heads // blueprint.num_kv_heads
        self.rank = rank
        self.num_layers = blueprint.num_layers
        self.head_size = blueprint.head_size
        self.num_kv_heads = share(blueprint.num_kv_heads).size
        self.num_heads = self.num_kv_heads * group_size
        self.vocabulary = share(blueprint.vocab_size)
        self.vocabulary_sizes = [share(blueprint.vocab_size, rank=other).size for other in range(num_ranks)]
        self._axes: dict[Axis, Cut] = {
            "query": share(blueprint.num_kv_heads, group_size * self.head_size),
            "key_value": share(blueprint.num_kv_heads, self.head_size),
            "mlp": share(blueprint.mlp_size),
        }

    def cut(self, segments: Sequence[Axis]) -> Cut:
        """Our part of each segment of a dimension that joins several."""
        parts: list[range] = []
        offset = 0
        for segment in (self._axes[axis] for axis in segments):
            parts += (range(offset + part.start, offset + part.stop) for part in segment.parts)
            offset += segment.full_size
        return Cut(tuple(parts), offset)
