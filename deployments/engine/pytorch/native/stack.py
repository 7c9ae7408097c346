"""Runs a whole step in one native call, in place of transformers' layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.batch import Chunk
from stopline.deployments.engine.pytorch.native.adapters import StepUpdates
from stopline.deployments.engine.pytorch.native.bindings import Activations, Batch, Layer, Stack, SumUpdate
from stopline.deployments.engine.pytorch.native.blueprint import Blueprint
from stopline.deployments.engine.pytorch.native.cache import NativeCache
from stopline.deployments.engine.pytorch.native.linear import Buffer, address
from stopline.deployments.engine.pytorch.native.parameters import Parameters
from stopline.deployments.engine.pytorch.ranks import Ranks

_ACTIVATIONS = {"silu": 0, "swish": 0, "gelu_pytorch_tanh": 1, "gelu_new": 1}
_LINE = 16  # floats in a line of the processor's cache


def can_fuse(blueprint: Blueprint) -> bool:
    return blueprint.arithmetic.activation in _ACTIVATIONS


class FusedStack:
    """Owns everything that its structs point to."""

    def __init__(self, parameters: Parameters, cache: NativeCache, ranks: Ranks) -> None:
        blueprint, fusion = parameters.blueprint, parameters.architecture.fusion
        self._fusion, self._arithmetic = fusion, blueprint.arithmetic
        self._parameters = parameters
        self._cache = cache
        self._ranks = ranks
        self._norms = {name: weight + fusion.norm_offset for name, weight in parameters.whole.items()}
        self._rotaries = list(dict.fromkeys(self._arithmetic.rotaries))
        self._rotary_table = torch.tensor(self._rotaries)
        self._windows = [scoring.window for scoring in self._arithmetic.scorings]
        self._kinds = list(dict.fromkeys(self._windows))  # layers with one window have the same blocks
        self._buffers: dict[str, Buffer] = {}
        self._failure: Exception | None = None
        layers = [self._describe_layer(index) for index in range(blueprint.num_layers)]
        self._stack = Stack(
            layers=(Layer * len(layers))(*layers),
            final_norm=address(self._norms["norm.weight"]),
            rotaries=address(self._rotary_table),
            embedding=parameters.embedding.matrix,
            head=parameters.head.matrix,
            num_layers=len(layers),
            first_token_id=parameters.shard.vocabulary.parts[0].start,
            activation=_ACTIVATIONS[self._arithmetic.activation],
            num_rotaries=len(self._rotaries),
            rotary_size=2 * (len(self._rotaries[0]) - 1),
            interleaves_rotary=fusion.interleaves_rotary,
            embedding_scale=blueprint.hidden_size**0.5 if fusion.scales_embedding else 1.0,
            epsilon=self._arithmetic.norm_epsilon,
            sum_update=SumUpdate(self._sum_update) if ranks.size > 1 else SumUpdate(),
        )
        self._grow(1)

    def forward(self, chunks: Sequence[Chunk], updates: StepUpdates | None = None) -> Tensor:
        flat = [self._cache.flatten(chunks, self._windows.index(window)) for window in self._kinds]
        batches = (Batch * len(flat))(*(each.struct for each in flat))
        if batches[0].num_tokens > len(self._buffers["update"].tensor):
            self._grow(batches[0].num_tokens)
        logits = Buffer(torch.empty(batches[0].num_logits, self._stack.head.num_outputs))
        self._activations.logits = logits.rows
        self._cache.library.forward(self._stack, batches, self._activations, updates and updates.struct)
        if self._failure:
            raise self._failure
        return logits.tensor

    def _sum_update(self, num_tokens: int) -> None:
        try:
            self._ranks.sum(self._buffers["update"].tensor[:num_tokens])
        except Exception as error:  # it cannot pass through C
            self._failure = error

    def _grow(self, num_tokens: int) -> None:
        shard, hidden = self._parameters.shard, self._parameters.blueprint.hidden_size
        quantized = not self._parameters.dtype.is_floating_point
        mlp = shard.cut(["mlp"]).size
        qkv = shard.cut(["query", "key_value", "key_value"]).size
        inputs = {"normed": hidden, "attended": shard.cut(["query"]).size, "activated": mlp}
        others = {"residual": hidden, "update": hidden, "qkv": qkv, "gate_up": 2 * mlp}
        others["turns"] = self._stack.num_rotaries * self._stack.rotary_size
        for name, width in (inputs | others).items():
            # A vector of padding, and an odd number of lines so that rows fall in different cache sets.
            stride = ((math.ceil(width / _LINE) + 1) | 1) * _LINE
            self._buffers[name] = Buffer(torch.zeros(num_tokens, stride), quantized and name in inputs)
        self._activations = Activations(**{name: buffer.rows for name, buffer in self._buffers.items()})

    def _describe_layer(self, index: int) -> Layer:
        def norm(name: str | None) -> int | None:
            return address(self._norms.get(f"layers.{index}.{name}.weight"))

        layer = Layer(
            before_attention=norm("input_layernorm"),
            after_attention=norm(self._fusion.after_attention),
            before_mlp=norm(self._fusion.before_mlp),
            after_mlp=norm(self._fusion.after_mlp),
            query_norm=norm("self_attn.q_norm"),
            key_norm=norm("self_attn.k_norm"),
            attention=self._cache.describe(index),
            rotary=self._rotaries.index(self._arithmetic.rotaries[index]),
            batch=self._kinds.index(self._windows[index]),
        )
        for name, projection in self._parameters.layers[index].items():
            layer.matrices[self._parameters.places[name]] = projection.matrix
        return layer
