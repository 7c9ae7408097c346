"""Runs a step through transformers' own layers, which hold one rank's shard of the weights."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.attention import Cache
from stopline.deployments.engine.pytorch.batch import Chunk
from stopline.deployments.engine.pytorch.linear import Linear
from stopline.deployments.engine.pytorch.parameters import Parameters
from stopline.deployments.engine.pytorch.ranks import Ranks
from stopline.deployments.engine.pytorch.sharding import Shard
from stopline.deployments.engine.pytorch.survey import build_empty_model


class Summed(nn.Module):
    """A linear layer whose inputs are split over the ranks."""

    def __init__(self, linear: Linear, ranks: Ranks) -> None:
        super().__init__()
        self.linear = linear
        self.ranks = ranks

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear(x)
        self.ranks.sum(y)
        return y


class SplitEmbedding(nn.Module):
    """Each rank looks up the tokens in its share of the vocabulary, and gives zeros for the others."""

    def __init__(self, table: Linear, share: range, scale: float, dtype: torch.dtype, ranks: Ranks) -> None:
        super().__init__()
        self.table = table
        self.share = share
        self.scale = torch.tensor(scale, dtype=dtype).item()  # rounded as in transformers
        self.dtype = dtype
        self.ranks = ranks

    def forward(self, token_ids: Tensor) -> Tensor:
        indices = token_ids - self.share.start
        nearest = indices.clamp(0, len(self.share) - 1)
        rows = self.table.rows(nearest).to(self.dtype) * (indices == nearest)[..., None]
        self.ranks.sum(rows)
        return rows * self.scale


class Decoder:
    def __init__(self, folder: Path, parameters: Parameters, cache: Cache, ranks: Ranks) -> None:
        architecture, kernels, shard = parameters.architecture, parameters.kernels, parameters.shard
        self._cache = cache
        self._head = parameters.head
        self._device = kernels.device
        self._no_logits = torch.empty(0, shard.vocabulary.size, device=kernels.device)
        self._model = model = build_empty_model(folder, kernels.device)
        # Gemma's scale is applied by the embedding in some versions of transformers, by the model in others.
        scale = model.config.hidden_size**0.5 if hasattr(model.get_input_embeddings(), "embed_scale") else 1.0
        share = shard.vocabulary.parts[0]
        self._embedding = SplitEmbedding(parameters.embedding, share, scale, kernels.dtype, ranks)
        model.set_input_embeddings(self._embedding)
        for layer, projections in zip(
            model.get_submodule(architecture.layers), parameters.layers, strict=True
        ):
            for name, linear in projections.items():
                layer.set_submodule(
                    name, Summed(linear, ranks) if name in architecture.split_inputs else linear
                )
            _narrow(layer.get_submodule(architecture.attention), shard)
        model.load_state_dict(parameters.whole, assign=True)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits for this rank's share of the vocabulary."""
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        for chunk in chunks:
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            logit_rows += range(len(token_ids) - chunk.num_logits, len(token_ids))
        inputs = torch.tensor([token_ids, positions], device=self._device)
        outputs = self._model(
            inputs_embeds=self._embedding(inputs[:1]),
            position_ids=inputs[1:],
            use_cache=False,
            attend=self._cache.begin_step(chunks),
        )
        return self._head(outputs.last_hidden_state[0, logit_rows]) if logit_rows else self._no_logits


def _narrow(attention: Any, shard: Shard) -> None:
    """Tells the layers that split a fused projection's output how many heads are here."""
    attention.config = copy.copy(attention.config)
    attention.config.num_attention_heads = shard.num_heads
    attention.num_key_value_heads = shard.num_kv_heads
    attention.split_size = shard.num_heads * shard.head_size
