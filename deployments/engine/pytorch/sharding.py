"""Which part of the model a rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deployments.engine.pytorch.architectures import Axis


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

    def __init__(self, config: Any, rank: int, num_ranks: int) -> None:
        def share(count: int, width: int = 1) -> Cut:
            first, last = (count * index // num_ranks for index in (rank, rank + 1))
            return Cut((range(first * width, last * width),), count * width)

        all_heads = config.num_attention_heads
        all_kv_heads = getattr(config, "num_key_value_heads", None) or all_heads
        mlp_size = getattr(config, "intermediate_size", None) or config.n_inner or 4 * config.hidden_size
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // all_heads
        self.num_kv_heads = share(all_kv_heads).size
        self.num_heads: int = self.num_kv_heads * all_heads // all_kv_heads
        self.vocabulary = share(config.vocab_size)
        self.vocabulary_sizes = [
            config.vocab_size * (index + 1) // num_ranks - config.vocab_size * index // num_ranks
            for index in range(num_ranks)
        ]
        self._axes: dict[Axis, Cut] = {
            "query": share(all_kv_heads, all_heads // all_kv_heads * self.head_size),
            "key_value": share(all_kv_heads, self.head_size),
            "mlp": share(mlp_size),
        }

    def cut(self, segments: Sequence[Axis]) -> Cut:
        """Our part of each segment of a dimension that joins several."""
        parts: list[range] = []
        offset = 0
        for segment in (self._axes[axis] for axis in segments):
            parts += (range(offset + part.start, offset + part.stop) for part in segment.parts)
            offset += segment.full_size
        return Cut(tuple(parts), offset)
