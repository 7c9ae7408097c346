"""transformers' decoder, holding one rank's shard of the weights in our layers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel

from deployments.engine.pytorch.architectures import Architecture
from deployments.engine.pytorch.attention import BLOCK_SIZE, Attend, paged_attention
from deployments.engine.pytorch.batch import Chunk
from deployments.engine.pytorch.checkpoint import Weights
from deployments.engine.pytorch.kernels import Kernels
from deployments.engine.pytorch.linear import INT8_GROUP_SIZE, Linear
from deployments.engine.pytorch.ranks import Ranks
from deployments.engine.pytorch.sharding import Cut, Shard

_HEAD = "lm_head.weight"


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
    """Made without weights, so that their size is known before `load` takes the memory."""

    head: Linear
    embedding: SplitEmbedding

    def __init__(self, config: Any, architecture: Architecture, ranks: Ranks) -> None:
        self.config = config
        self.architecture = architecture
        self.ranks = ranks
        self.shard = Shard(config, ranks.rank, ranks.size)
        AttentionInterface.register("stopline", paged_attention)
        with torch.device("meta"):
            self.model = AutoModel.from_config(config, attn_implementation="stopline").eval()
        self.layers = self.model.get_submodule(architecture.layers)
        embedding = self.model.get_input_embeddings()
        self.embedding_name = next(name for name, child in self.model.named_children() if child is embedding)

        hidden = Cut.whole(config.hidden_size)
        # The outputs and inputs that we hold of each of a layer's projections.
        self._cuts = {
            name: (self.shard.cut(axes), hidden) for name, axes in architecture.split_outputs.items()
        }
        self._cuts |= {
            name: (hidden, self.shard.cut([axis])) for name, axis in architecture.split_inputs.items()
        }

    def weight_bytes(self, kernels: Kernels) -> int:
        """Of this rank's matrices."""
        per_layer = sum(outputs.size * inputs.size for outputs, inputs in self._cuts.values())
        per_table = self.shard.vocabulary.size * self.config.hidden_size
        count = len(self.layers) * per_layer + per_table * (1 if self.config.tie_word_embeddings else 2)
        scale_bytes = 2 * count // INT8_GROUP_SIZE if kernels.weight_dtype == torch.int8 else 0
        return count * kernels.weight_dtype.itemsize + scale_bytes

    def block_bytes(self, kernels: Kernels) -> int:
        """Of this rank's keys and values in one block of the cache."""
        num_heads = 2 * len(self.layers) * self.shard.num_kv_heads
        return BLOCK_SIZE * num_heads * kernels.head_bytes(self.shard.head_size)

    def load(self, weights: Weights, kernels: Kernels) -> None:
        self._device = kernels.device
        # The largest tensors come first, while there is room for their passing copies.
        self._load_vocabulary(weights, kernels)
        for index, layer in enumerate(self.layers):
            for name in self._cuts:
                path = f"{self.architecture.layers}.{index}.{name}"
                layer.set_submodule(name, self._load_projection(path, name, weights, kernels))
            self._narrow(layer.get_submodule(self.architecture.attention))
        rest = {
            name: [Cut.whole(size) for size in value.shape] for name, value in self.model.named_parameters()
        }
        state = {name: _read_exact(weights, name, cuts, kernels) for name, cuts in rest.items()}
        self.model.load_state_dict(state, assign=True)
        for name, child in list(self.model.named_children()):
            if name.startswith("rotary_emb"):  # its frequencies are computed, not stored
                self.model.set_submodule(name, type(child)(child.config).to(kernels.device))

    def forward(self, chunks: Sequence[Chunk], attend: Attend) -> Tensor:
        """The logits for this rank's share of the vocabulary."""
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        for chunk in chunks:
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            logit_rows += range(len(token_ids) - chunk.num_logits, len(token_ids))
        inputs = torch.tensor([token_ids, positions], device=self._device)
        outputs = self.model(
            inputs_embeds=self.embedding(inputs[:1]), position_ids=inputs[1:], use_cache=False, attend=attend
        )
        if not logit_rows:
            return torch.empty(0, self.shard.vocabulary.size, device=self._device)
        return self.head(outputs.last_hidden_state[0, logit_rows])

    def _load_vocabulary(self, weights: Weights, kernels: Kernels) -> None:
        name = f"{self.embedding_name}.weight"
        cuts = (self.shard.vocabulary, Cut.whole(self.config.hidden_size))
        tied = self.config.tie_word_embeddings
        if tied and name not in weights and _HEAD in weights:
            name = _HEAD
        self.head = kernels.linear(weights.read(name if tied else _HEAD, cuts), None)
        table = kernels.table(weights.read(name, cuts), self.head if tied else None)
        # Gemma's scale is applied by the embedding in some versions of transformers, by the model in others.
        scales = hasattr(self.model.get_input_embeddings(), "embed_scale")
        scale = self.config.hidden_size**0.5 if scales else 1.0
        self.embedding = SplitEmbedding(table, cuts[0].parts[0], scale, kernels.dtype, self.ranks)
        self.model.set_submodule(self.embedding_name, self.embedding)

    def _load_projection(self, path: str, name: str, weights: Weights, kernels: Kernels) -> nn.Module:
        original = self.model.get_submodule(path)
        outputs, inputs = self._cuts[name]
        if isinstance(original, nn.Linear):
            weight = weights.read(f"{path}.weight", (outputs, inputs))
        else:  # GPT-2's Conv1D
            weight = weights.read(f"{path}.weight", (inputs, outputs)).T
        summed = name in self.architecture.split_inputs
        has_bias = original.bias is not None and not (summed and self.ranks.rank > 0)  # added once to a sum
        bias = _read_exact(weights, f"{path}.bias", [outputs], kernels) if has_bias else None
        linear = kernels.linear(weight, bias)
        return Summed(linear, self.ranks) if summed else linear

    def _narrow(self, attention: Any) -> None:
        """Tells the layers that split a fused projection's output how many heads are here."""
        attention.config = copy.copy(attention.config)
        attention.config.num_attention_heads = self.shard.num_heads
        attention.num_key_value_heads = self.shard.num_kv_heads
        attention.split_size = self.shard.num_heads * self.shard.head_size


def _read_exact(weights: Weights, name: str, cuts: Sequence[Cut], kernels: Kernels) -> Tensor:
    """A small tensor, kept in the precision of the arithmetic."""
    return weights.read(name, cuts).to(kernels.device, kernels.dtype, copy=True)
