"""Runs a loaded decoder's whole step in one native call, in place of transformers' layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deployments.engine.pytorch.architectures import Fusion
from deployments.engine.pytorch.attention import Scoring
from deployments.engine.pytorch.batch import Chunk
from deployments.engine.pytorch.decoder import Decoder
from deployments.engine.pytorch.native.cache import NativeCache
from deployments.engine.pytorch.native.library import Activations, Layer, Matrix, Stack, SumUpdate
from deployments.engine.pytorch.native.linear import Buffer, PackedLinear

_ACTIVATIONS = {"silu": 0, "swish": 0, "gelu_pytorch_tanh": 1, "gelu_new": 1}
_LINE = 16  # floats in a line of the processor's cache


def can_fuse(decoder: Decoder) -> bool:
    return decoder.architecture.fusion is not None and _name_activation(decoder) in _ACTIVATIONS


class FusedStack:
    """It points into the decoder's packed weights, and copies only the norms'."""

    def __init__(self, decoder: Decoder, cache: NativeCache, quantized: bool) -> None:
        assert decoder.architecture.fusion is not None
        self._fusion: Fusion = decoder.architecture.fusion
        self._decoder = decoder
        self._cache = cache
        self._quantized = quantized
        self._norms: list[Tensor] = []
        self._rotaries: list[list[float]] = []
        self._buffers: dict[str, Buffer] = {}
        self._failure: Exception | None = None
        scorings = _observe_scorings(decoder)
        layers = [self._describe_layer(index, scoring) for index, scoring in enumerate(scorings)]
        self._rotary_table = torch.tensor(self._rotaries)
        self._stack = Stack(
            layers=(Layer * len(layers))(*layers),
            final_norm=self._keep_norm(decoder.model, "norm"),
            rotaries=self._rotary_table.data_ptr(),
            embedding=_matrix(decoder.embedding.table),
            head=_matrix(decoder.head),
            num_layers=len(layers),
            first_token_id=decoder.embedding.share.start,
            activation=_ACTIVATIONS[_name_activation(decoder)],
            num_rotaries=len(self._rotaries),
            rotary_size=2 * (len(self._rotaries[0]) - 1),
            interleaves_rotary=self._fusion.interleaves_rotary,
            embedding_scale=decoder.config.hidden_size**0.5 if self._fusion.scales_embedding else 1.0,
            epsilon=decoder.config.rms_norm_eps,
            sum_update=SumUpdate(self._sum_update) if decoder.ranks.size > 1 else SumUpdate(),
        )
        self._grow(1)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        batch = self._cache.flatten(chunks)
        if batch.struct.num_tokens > len(self._buffers["update"].tensor):
            self._grow(batch.struct.num_tokens)
        logits = Buffer(torch.empty(batch.struct.num_logits, self._stack.head.num_outputs))
        self._activations.logits = logits.rows
        self._cache.library.forward(self._stack, batch.struct, self._activations)
        if self._failure:
            raise self._failure
        return logits.tensor

    def _sum_update(self, num_tokens: int) -> None:
        try:
            self._decoder.ranks.sum(self._buffers["update"].tensor[:num_tokens])
        except Exception as error:  # it cannot pass through C
            self._failure = error

    def _grow(self, num_tokens: int) -> None:
        shard, hidden = self._decoder.shard, self._decoder.config.hidden_size
        mlp = shard.cut(["mlp"]).size
        qkv = shard.cut(["query", "key_value", "key_value"]).size
        inputs = {"normed": hidden, "attended": shard.cut(["query"]).size, "activated": mlp}
        others = {"residual": hidden, "update": hidden, "qkv": qkv, "gate_up": 2 * mlp}
        others["turns"] = self._stack.num_rotaries * self._stack.rotary_size
        for name, width in (inputs | others).items():
            # A vector of padding, and an odd number of lines so that rows fall in different cache sets.
            stride = ((math.ceil(width / _LINE) + 1) | 1) * _LINE
            self._buffers[name] = Buffer(torch.zeros(num_tokens, stride), self._quantized and name in inputs)
        self._activations = Activations(**{name: buffer.rows for name, buffer in self._buffers.items()})

    def _describe_layer(self, index: int, scoring: Scoring) -> Layer:
        layer, architecture = self._decoder.layers[index], self._decoder.architecture
        qkv: list[Matrix] = []
        gate_up: list[Matrix] = []
        for name, axes in architecture.split_outputs.items():
            (gate_up if "mlp" in axes else qkv).append(_matrix(layer.get_submodule(name)))
        output, down = (_matrix(layer.get_submodule(name).linear) for name in architecture.split_inputs)
        rotary = _find_rotary(self._decoder, index)
        if rotary not in self._rotaries:
            self._rotaries.append(rotary)
        return Layer(
            qkv=tuple(qkv),
            gate_up=tuple(gate_up),
            output=output,
            down=down,
            num_qkv=len(qkv),
            num_gate_up=len(gate_up),
            before_attention=self._keep_norm(layer, "input_layernorm"),
            after_attention=self._keep_norm(layer, self._fusion.after_attention),
            before_mlp=self._keep_norm(layer, self._fusion.before_mlp),
            after_mlp=self._keep_norm(layer, self._fusion.after_mlp),
            query_norm=self._keep_norm(layer.self_attn, "q_norm"),
            key_norm=self._keep_norm(layer.self_attn, "k_norm"),
            attention=self._cache.describe(index, scoring),
            rotary=self._rotaries.index(rotary),
        )

    def _keep_norm(self, parent: Any, name: str | None) -> int | None:
        if name is None or not hasattr(parent, name):
            return None
        self._norms.append(getattr(parent, name).weight.detach() + self._fusion.norm_offset)
        return self._norms[-1].data_ptr()


def _matrix(linear: nn.Module) -> Matrix:
    assert isinstance(linear, PackedLinear)
    return linear.matrix


def _name_activation(decoder: Decoder) -> str:
    """Gemma 1 configs may have both names, and its layers read `hidden_act`. Later ones read the other."""
    config = decoder.config
    return config.hidden_activation if config.model_type in ("gemma2", "gemma3_text") else config.hidden_act


@torch.no_grad()
def _observe_scorings(decoder: Decoder) -> list[Scoring]:
    """Each architecture has its own rule for which layers have a window, so ask its code."""
    scorings = []

    def record(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scorings.append(scoring)
        return query

    decoder.forward([Chunk([0], 0, [], 0)], record)
    return scorings


def _find_rotary(decoder: Decoder, layer: int) -> list[float]:
    """The scale, and then the frequencies."""
    # Gemma 3 has a set for each kind of layer: in one module since transformers 5, in two before.
    rotary, prefix = decoder.model.rotary_emb, ""
    if not hasattr(rotary, "inv_freq"):
        prefix = f"{decoder.config.layer_types[layer]}_"
    elif hasattr(decoder.model, "rotary_emb_local") and decoder.layers[layer].self_attn.is_sliding:
        rotary = decoder.model.rotary_emb_local
    return [getattr(rotary, f"{prefix}attention_scaling"), *getattr(rotary, f"{prefix}inv_freq").tolist()]
