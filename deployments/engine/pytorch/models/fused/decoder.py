"""Finds in a loaded network the parts that the fused stack computes with."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from stopline.deployments.engine.pytorch.kernels.cpu.attention import NativeCache
from stopline.deployments.engine.pytorch.kernels.cpu.bindings import (
    ACTIVATIONS,
    DOWN,
    GATE_UP,
    NUM_MATRICES,
    OUTPUT,
    QKV,
    Matrix,
)
from stopline.deployments.engine.pytorch.kernels.cpu.linear import PackedLinear
from stopline.deployments.engine.pytorch.layers.cpu import PackedEmbedding
from stopline.deployments.engine.pytorch.models.fused.mixtures import SparseMlp
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.pytorch.runtime.shard import Shard
from stopline.deployments.engine.pytorch.support.architectures import ARCHITECTURES, Architecture


class Projection(NamedTuple):
    """A rank's part of a linear layer."""

    path: str
    matrix: Matrix
    outputs: Shard
    inputs: Shard


@dataclass(frozen=True)
class Decoder:
    """It points into the network's weights, and copies none."""

    module: Any  # transformers' bare decoder
    architecture: Architecture
    activation: int
    table_path: str
    table: PackedLinear
    # By their places in an adapter: `NUM_MATRICES` for each layer, some of them unused, and then the head.
    projections: dict[int, Projection]
    sparse_mlps: dict[int, SparseMlp]  # by layer. Those layers have no projections for an MLP

    @property
    def head(self) -> Projection:
        return self.projections[len(self.module.layers) * NUM_MATRICES]


def find_decoder(network: Network, num_ranks: int) -> Decoder | None:
    """None unless the stack can compute all that the network does."""
    model = network.module
    config, table = model.config.get_text_config(), model.get_input_embeddings()
    architecture = ARCHITECTURES.get(config.model_type)
    if architecture is None or not isinstance(table, PackedEmbedding):
        return None
    activation = ACTIVATIONS.get(getattr(config, architecture.activation_field))
    if activation is None or network.rotary_limit or not all(map(NativeCache.can_hold, network.layers)):
        return None

    decoder = model.get_decoder()
    sparse_mlps = {}
    for index, layer in enumerate(decoder.layers):
        if architecture.has_experts and hasattr(layer.mlp, "experts"):
            if (mlp := SparseMlp.find(layer.mlp, num_ranks)) is None:
                return None
            sparse_mlps[index] = mlp
    runs = (
        (QKV, architecture.qkv, "outputs"),
        (OUTPUT, ["self_attn.o_proj"], "inputs"),
        (GATE_UP, architecture.gate_up, "outputs"),
        (DOWN, ["mlp.down_proj"], "inputs"),
    )
    wanted = {len(decoder.layers) * NUM_MATRICES: (model.get_output_embeddings(), "gathered")} | {
        index * NUM_MATRICES + place: (layer.get_submodule(name), kind)
        for index, layer in enumerate(decoder.layers)
        for first, names, kind in runs
        if first < GATE_UP or index not in sparse_mlps
        for place, name in enumerate(names, first)
    }
    paths = {module: path for path, module in model.named_modules()}
    projections = {}
    for place, (linear, kind) in wanted.items():
        parts, split = network.kernels.list_matrices(linear), network.splits.get(paths[linear])
        if len(parts) != 1 or (num_ranks > 1 and (split is None or split.kind != kind)):
            return None
        [matrix] = parts
        outputs = split.shard if split and kind != "inputs" else Shard.whole(matrix.num_outputs)
        inputs = split.shard if split and kind == "inputs" else Shard.whole(matrix.num_inputs)
        projections[place] = Projection(paths[linear], matrix, outputs, inputs)
    return Decoder(decoder, architecture, activation, paths[table], table.packed, projections, sparse_mlps)
