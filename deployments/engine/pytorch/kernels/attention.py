"""What an attention kernel is told of a layer."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Scoring(NamedTuple):
    """How one layer's queries score keys."""

    scale: float
    window: int | None
    softcap: float | None
    is_chunked: bool = False  # the window does not slide: it begins at each multiple of its size
    sees_runs: bool = False  # a picture's tokens also see the later ones of their run


class AttentionLayer(NamedTuple):
    """One rank's part of a layer."""

    num_heads: int
    num_kv_heads: int
    key_size: int
    value_size: int
    scoring: Scoring
    sinks: Tensor | None = None  # for each head, a score that joins the softmax and has no value
    is_latent: bool = False  # a value is the start of its key, so the keys alone need be stored

    @property
    def window(self) -> int | None:
        return self.scoring.window

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads


# (index of the layer, queries, keys, values) -> outputs. Tensors are `[tokens, heads, size]`, in any strides.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
