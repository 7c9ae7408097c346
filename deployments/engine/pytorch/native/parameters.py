"""One rank's shard of the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.native.architectures import Architecture
from stopline.deployments.engine.pytorch.native.bindings import DOWN, GATE_UP, OUTPUT, QKV, Library
from stopline.deployments.engine.pytorch.native.blueprint import Blueprint
from stopline.deployments.engine.pytorch.native.linear import (
    Arena,
    PackedLinear,
    choose_table_dtype,
    count_weight_bytes,
)
from stopline.deployments.engine.pytorch.native.sharding import Shard
from stopline.deployments.engine.pytorch.weights import Cut, Weights

_HEAD = "lm_head.weight"


class Parameters:
    """Made empty, so that their size is known before `load` takes the memory."""

    head: PackedLinear
    embedding: PackedLinear
    layers: list[dict[str, PackedLinear]]  # each layer's projections, by name
    whole: dict[str, Tensor]  # what every rank holds all of: the norms

    def __init__(
        self,
        blueprint: Blueprint,
        architecture: Architecture,
        shard: Shard,
        dtype: torch.dtype,
        library: Library,
    ) -> None:
        self.blueprint = blueprint
        self.architecture = architecture
        self.shard = shard
        self.dtype = dtype
        self.library = library
        self._arena = Arena()
        hidden = Cut.whole(blueprint.hidden_size)
        # The outputs and the inputs that we hold of each projection.
        self.cuts = {name: (shard.cut(axes), hidden) for name, axes in architecture.split_outputs.items()}
        self.cuts |= {name: (hidden, shard.cut([axis])) for name, axis in architecture.split_inputs.items()}
        runs = zip((QKV, OUTPUT, GATE_UP, DOWN), architecture.projections, strict=True)
        # Each projection's index among a layer's matrices in the kernels.
        self.places = {name: place for first, names in runs for place, name in enumerate(names, first)}

    @property
    def num_bytes(self) -> int:
        """Of the matrices."""
        blueprint, dtype = self.blueprint, self.dtype
        per_layer = sum(outputs.size * inputs.size for outputs, inputs in self.cuts.values())
        tables = self.shard.vocabulary.size * blueprint.hidden_size * (1 if blueprint.is_tied else 2)
        table_bytes = tables * count_weight_bytes(choose_table_dtype(dtype))
        return int(blueprint.num_layers * per_layer * count_weight_bytes(dtype) + table_bytes)

    def load(self, weights: Weights) -> None:
        unread = dict(self.blueprint.shapes)
        # The largest tensors come first, while there is room for their passing copies.
        self._load_vocabulary(weights)
        del unread[self.blueprint.embedding]
        self.layers = [{} for _ in range(self.blueprint.num_layers)]
        for index, projections in enumerate(self.layers):
            for name in self.cuts:
                path = f"layers.{index}.{name}"
                del unread[f"{path}.weight"]
                has_bias = unread.pop(f"{path}.bias", None) is not None
                projections[name] = self._load_projection(weights, path, name, has_bias)
        self.whole = {name: self._copy(weights, name, list(map(Cut.whole, unread[name]))) for name in unread}

    def _load_vocabulary(self, weights: Weights) -> None:
        name, is_tied = self.blueprint.embedding, self.blueprint.is_tied
        if is_tied and name not in weights and _HEAD in weights:
            name = _HEAD
        cuts = (self.shard.vocabulary, Cut.whole(self.blueprint.hidden_size))
        self.head = self._pack_table(weights.read(name if is_tied else _HEAD, cuts))
        self.embedding = self.head if is_tied else self._pack_table(weights.read(name, cuts))

    def _load_projection(self, weights: Weights, path: str, name: str, has_bias: bool) -> PackedLinear:
        outputs, inputs = self.cuts[name]
        weight = weights.read(f"{path}.weight", (outputs, inputs))
        if name in self.architecture.split_inputs and self.shard.rank > 0:
            has_bias = False  # a sum over the ranks needs it once
        bias = self._copy(weights, f"{path}.bias", [outputs]) if has_bias else None
        return PackedLinear(weight, bias, self.dtype, self.library, self._arena)

    def _pack_table(self, weight: Tensor) -> PackedLinear:
        return PackedLinear(weight, None, choose_table_dtype(self.dtype), self.library, self._arena)

    def _copy(self, weights: Weights, name: str, cuts: Sequence[Cut]) -> Tensor:
        """A small tensor, in the precision of the arithmetic."""
        return weights.read(name, cuts).to(torch.float32, copy=True)
