"""Runs a whole step in one native call, in place of transformers' layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer
from stopline.deployments.engine.pytorch.kernels.cpu.attention import NativeCache
from stopline.deployments.engine.pytorch.kernels.cpu.bindings import (
    DOWN,
    NUM_MATRICES,
    OUTPUT,
    Activations,
    Layer,
    Stack,
    SumUpdate,
    TokenBatch,
    Updates,
)
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Format, RowBuffer, address
from stopline.deployments.engine.pytorch.models.fused.decoder import Decoder
from stopline.deployments.engine.pytorch.models.fused.mixtures import Mixtures
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.model.transformers_compat import read_rotary

_NO_TOKEN = -1  # no rank has an embedding for it


class FusedStack:
    """Owns everything that its structs point to. Every rank makes one."""

    def __init__(
        self, decoder: Decoder, attentions: Sequence[AttentionLayer], cache: NativeCache, ranks: Ranks
    ) -> None:
        config, architecture = decoder.module.config, decoder.architecture
        self.decoder = decoder
        self.library = cache.library
        self.ranks = ranks
        self._cache = cache
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._head_sizes = ranks.exchange(decoder.head.matrix.num_outputs)
        self._mixtures = Mixtures(decoder.sparse_mlps, cache.library, ranks)
        self._norms: list[Tensor] = []
        self._windows = [attention.window for attention in attentions]
        self._kinds = list(dict.fromkeys(self._windows))  # layers with one window have the same blocks
        rotaries = [read_rotary(decoder.module, index) for index in range(len(attentions))]
        distinct = list(dict.fromkeys(rotaries))
        self._rotary_table = torch.tensor(distinct)
        self._buffers: dict[str, RowBuffer] = {}
        self._failure: Exception | None = None
        layers = [self._describe_layer(index, distinct.index(each)) for index, each in enumerate(rotaries)]
        self._stack = Stack(
            layers=(Layer * len(layers))(*layers),
            final_norm=self._keep_norm(decoder.module, "norm"),
            rotaries=address(self._rotary_table),
            embedding=decoder.table.matrix,
            head=decoder.head.matrix,
            num_layers=len(layers),
            first_token_id=sum(ranks.exchange(decoder.table.matrix.num_outputs)[: ranks.rank]),
            activation=decoder.activation,
            num_rotaries=len(distinct),
            rotary_size=2 * (len(distinct[0]) - 1),
            interleaves_rotary=architecture.interleaves_rotary,
            embedding_scale=config.hidden_size**0.5 if architecture.scales_embedding else 1.0,
            epsilon=config.rms_norm_eps,
            sum_update=SumUpdate(self._sum_update) if ranks.size > 1 else SumUpdate(),
        )
        self._grow(1)

    def forward(
        self, chunks: Sequence[Chunk], updates: Updates | None = None, addends: Tensor | None = None
    ) -> Tensor:
        """`addends` has a row to add to each token's embedding. The ranks' are summed."""
        flat = [self._cache.flatten(chunks, self._windows.index(window)) for window in self._kinds]
        batches = (TokenBatch * len(flat))(*(each.struct for each in flat))
        if batches[0].num_tokens > self._max_tokens:
            self._grow(batches[0].num_tokens)
        if any(chunk.image_rows for chunk in chunks):
            addends = self._splice_images(chunks, batches[0], addends)
        ours = RowBuffer(torch.empty(batches[0].num_logits, self._stack.head.num_outputs))
        self._activations.logits, self._activations.addends = ours.rows, address(addends)
        self.library.forward(self._stack, batches, self._activations, updates)
        if self._failure:
            raise self._failure
        logits = self.ranks.share_columns(ours.tensor, self._head_sizes)
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def _splice_images(self, chunks: Sequence[Chunk], batch: TokenBatch, addends: Tensor | None) -> Tensor:
        """Puts an image's features in the place of its tokens' embeddings."""
        if addends is None:
            addends = torch.zeros(batch.num_tokens, self._stack.head.num_inputs)
        first = 0
        for chunk in chunks:
            for image in chunk.image_rows:
                rows = [first + slot for slot in image.slots]
                for row in rows:
                    batch.token_ids[row] = _NO_TOKEN
                if rows:  # on every rank, so that features which do not fit fail on all
                    features = torch.frombuffer(bytearray(image.features), dtype=torch.float32)
                    addends[rows] = features.view(len(rows), -1) * (self.ranks.rank == 0)
                    addends[rows] /= self._stack.embedding_scale
            first += len(chunk.token_ids)
        return addends

    def _sum_update(self, num_tokens: int) -> None:
        try:
            self.ranks.sum(self._buffers["update"].tensor[:num_tokens])
        except Exception as error:  # it cannot pass through C
            self._failure = error

    def _grow(self, num_tokens: int) -> None:
        decoder, hidden = self.decoder, self._stack.head.num_inputs
        layers = self._stack.layers[: self._stack.num_layers]
        experts = [side.format for each in decoder.sparse_mlps.values() for side in (each.ups, each.downs)]
        # Both kinds of integers read the same inputs, and no model mixes them with other rounded ones.
        form = Format(max(*experts, *(each.matrix.format for each in decoder.projections.values())))
        mlp, matrices = max(layer.matrices[DOWN].num_inputs for layer in layers), layers[0].matrices
        inputs = {"normed": hidden, "attended": matrices[OUTPUT].num_inputs, "activated": mlp}
        others = {"residual": hidden, "update": hidden, "gate_up": 2 * mlp}
        others["qkv"] = sum(matrix.num_outputs for matrix in matrices[:OUTPUT])
        others["turns"] = self._stack.num_rotaries * self._stack.rotary_size
        self._buffers = {name: RowBuffer.padded(num_tokens, width, form) for name, width in inputs.items()}
        self._buffers |= {name: RowBuffer.padded(num_tokens, width) for name, width in others.items()}
        rows = {name: buffer.rows for name, buffer in self._buffers.items()}
        self._activations = Activations(**rows, routing=self._mixtures.make_room(num_tokens, form))
        self._max_tokens = num_tokens

    def _describe_layer(self, index: int, rotary: int) -> Layer:
        module, architecture = self.decoder.module.layers[index], self.decoder.architecture
        layer = Layer(
            before_attention=self._keep_norm(module, "input_layernorm"),
            after_attention=self._keep_norm(module, architecture.after_attention),
            before_mlp=self._keep_norm(module, architecture.before_mlp),
            after_mlp=self._keep_norm(module, architecture.after_mlp),
            query_norm=self._keep_norm(module.self_attn, "q_norm"),
            key_norm=self._keep_norm(module.self_attn, "k_norm"),
            attention=self._cache.describe(index),
            mixture=self._mixtures.by_layer.get(index),
            rotary=rotary,
            batch=self._kinds.index(self._windows[index]),
        )
        for place in range(NUM_MATRICES):
            if projection := self.decoder.projections.get(index * NUM_MATRICES + place):
                layer.matrices[place] = projection.matrix
        return layer

    def _keep_norm(self, parent: Any, name: str | None) -> int | None:
        """The address of its weight, if the parent has such a norm."""
        if (norm := dict(parent.named_children()).get(name)) is None:
            return None
        self._norms.append(norm.weight.float() + self.decoder.architecture.norm_offset)
        return address(self._norms[-1])
