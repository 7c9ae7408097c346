"""One rank's shard of the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.architectures import Architecture
from stopline.deployments.engine.pytorch.blueprint import Blueprint
from stopline.deployments.engine.pytorch.checkpoint import Weights
from stopline.deployments.engine.pytorch.kernels import Kernels
from stopline.deployments.engine.pytorch.linear import INT8_GROUP_SIZE, Linear
from stopline.deployments.engine.pytorch.sharding import Cut, Shard

_HEAD = "lm_head.weight"


class Parameters:
    """Made empty, so that their size is known before `load` takes the memory."""

    head: Linear
    embedding: Linear
    layers: list[dict[str, Linear]]  # each layer's projections, by their names in the architecture's row
    whole: dict[str, Tensor]  # what every rank holds all of: norms, and learned positions

    def __init__(
        self, blueprint: Blueprint, architecture: Architecture, shard: Shard, kernels: Kernels
    ) -> None:
        self.blueprint = blueprint
        self.architecture = architecture
        self.shard = shard
        self.kernels = kernels
        hidden = Cut.whole(blueprint.hidden_size)
        # The outputs and the inputs that we hold of each projection.
        self._cuts = {name: (shard.cut(axes), hidden) for name, axes in architecture.split_outputs.items()}
        self._cuts |= {name: (hidden, shard.cut([axis])) for name, axis in architecture.split_inputs.items()}

    @property
    def num_bytes(self) -> int:
        """Of the matrices."""
        blueprint, dtype = self.blueprint, self.kernels.weight_dtype
        per_layer = sum(outputs.size * inputs.size for outputs, inputs in self._cuts.values())
        per_table = self.shard.vocabulary.size * blueprint.hidden_size
        count = blueprint.num_layers * per_layer + per_table * (1 if blueprint.is_tied else 2)
        return count * dtype.itemsize + (2 * count // INT8_GROUP_SIZE if dtype == torch.int8 else 0)

    @property
    def activation_bytes(self) -> int:
        """About the most that a token holds at once: the MLP's values, and copies of its hidden state."""
        width = 4 * self.shard.cut(["mlp"]).size + 8 * self.blueprint.hidden_size
        return width * self.kernels.dtype.itemsize

    def load(self, weights: Weights) -> None:
        unread = dict(self.blueprint.shapes)
        # The largest tensors come first, while there is room for their passing copies.
        self._load_vocabulary(weights)
        del unread[self.blueprint.embedding]
        self.layers = [{} for _ in range(self.blueprint.num_layers)]
        for index, projections in enumerate(self.layers):
            for name in self._cuts:
                path = f"{self.architecture.layers}.{index}.{name}"
                del unread[f"{path}.weight"]
                has_bias = unread.pop(f"{path}.bias", None) is not None
                projections[name] = self._load_projection(weights, path, name, has_bias)
        self.whole = {name: self._copy(weights, name, list(map(Cut.whole, unread[name]))) for name in unread}

    def _load_vocabulary(self, weights: Weights) -> None:
        name, is_tied = self.blueprint.embedding, self.blueprint.is_tied
        if is_tied and name not in weights and _HEAD in weights:
            name = _HEAD
        cuts = (self.shard.vocabulary, Cut.whole(self.blueprint.hidden_size))
        self.head = self.kernels.linear(weights.read(name if is_tied else _HEAD, cuts), None)
        self.embedding = self.kernels.table(weights.read(name, cuts), self.head if is_tied else None)

    def _load_projection(self, weights: Weights, path: str, name: str, has_bias: bool) -> Linear:
        outputs, inputs = self._cuts[name]
        if self.architecture.transposes_weights:
            weight = weights.read(f"{path}.weight", (inputs, outputs)).T
        else:
            weight = weights.read(f"{path}.weight", (outputs, inputs))
        if name in self.architecture.split_inputs and self.shard.rank > 0:
            has_bias = False  # a sum over the ranks needs it once
        bias = self._copy(weights, f"{path}.bias", [outputs]) if has_bias else None
        return self.kernels.linear(weight, bias)

    def _copy(self, weights: Weights, name: str, cuts: Sequence[Cut]) -> Tensor:
        """A small tensor, in the precision of the arithmetic."""
        return weights.read(name, cuts).to(self.kernels.device, self.kernels.dtype, copy=True)
