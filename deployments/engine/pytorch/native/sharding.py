"""Which part of the model a rank holds."""

from collections.abc import Sequence

from stopline.deployments.engine.pytorch.native.architectures import Axis
from stopline.deployments.engine.pytorch.native.blueprint import Blueprint
from stopline.deployments.engine.pytorch.weights import Cut


class Shard:
    """A run of key-value heads with their query heads, and like shares of the MLP and the vocabulary."""

    def __init__(self, blueprint: Blueprint, rank: int, num_ranks: int) -> None:
        def share(count: int, width: int = 1, rank: int = rank) -> Cut:
            return Cut.share(count, width, rank, num_ranks)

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
        return Cut.join([self._axes[axis] for axis in segments])
