"""What transformers' code makes of a config.json, as plain data."""

from typing import Any

from msgspec import Struct

from stopline.deployments.engine.pytorch.attention import Scoring


class Arithmetic(Struct, frozen=True):
    """What the fused stack needs to compute as transformers' layers would."""

    activation: str
    norm_epsilon: float
    scorings: list[Scoring]  # by layer
    rotaries: list[tuple[float, ...]]  # by layer: a scale, and then the frequencies


class Blueprint(Struct, frozen=True, kw_only=True):
    config: dict[str, Any]  # with its defaults filled in
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    is_tied: bool
    embedding: str  # the name of its weight
    shapes: dict[str, list[int]]  # of every tensor but the output head
    arithmetic: Arithmetic
