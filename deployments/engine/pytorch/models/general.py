"""The general `Model`, which runs transformers' layers eagerly on any device. The others build on it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from stopline.deployments.engine.pytorch.cache.layout import Shape, lay_out_tokens
from stopline.deployments.engine.pytorch.cache.plain import TorchCache
from stopline.deployments.engine.pytorch.cache.planning import CacheCost, estimate_step_bytes
from stopline.deployments.engine.pytorch.cache.rows import CacheRows
from stopline.deployments.engine.pytorch.images.splicing import Splicer
from stopline.deployments.engine.pytorch.kernels.attention import Attend, AttentionLayer
from stopline.deployments.engine.pytorch.kernels.cpu.attention import NativeCache
from stopline.deployments.engine.pytorch.kernels.cpu.draw import NativeDraw
from stopline.deployments.engine.pytorch.lora.layers import LayerAdapters
from stopline.deployments.engine.pytorch.lora.store import Adaptable
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.pytorch.network.network import Network, StepInputs
from stopline.deployments.engine.pytorch.network.states import StateGroup, group_states
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.pytorch.runtime.transfer import TransferBuffer
from stopline.deployments.engine.scheduling.batch import Capacity, Chunk
from stopline.deployments.engine.transfer.rows import ImmovableError


class GeneralModel(Model):
    """Every rank calls `allocate` before the first step."""

    is_fused = False  # whether fused kernels stand in for transformers' code. Clear it to do without them.

    def __init__(self, context: RankContext, network: Network, splicer: Splicer | None = None) -> None:
        self.context = context
        self.network = network
        self.ranks = context.ranks
        self.vocab_size = network.vocab_size
        self.weight_bytes = network.weight_bytes
        self._splicer = splicer
        self._library = network.kernels.library if all(map(NativeCache.can_hold, network.layers)) else None
        self._stored_dtype = (
            torch.float16 if context.spec.engine.kv_cache_dtype == "float16" else network.dtype
        )
        if network.kernels.library:
            self.draw = NativeDraw(network.kernels.library)
        by_window: Counter[int | None] = Counter()
        for layer in network.layers:
            by_window[layer.window] += self._count_block_bytes(layer)
        self.cache_cost = CacheCost(dict(by_window), network.states.slot_bytes if network.states else 0)
        self.block_bytes = by_window.total()

    @property
    def description(self) -> str:
        name, kernels, capacity = self.network.module.config.model_type, self.network.kernels, self.capacity
        dtype = str(kernels.weight_dtype).removeprefix("torch.")
        states = f" and {capacity.num_states} state slots" if capacity.num_states else ""
        return (
            f"{name} in {dtype} on {self.ranks.size} x {kernels.device.type}, "
            f"{self._describe_path()}{kernels.describe_weights()}, "
            f"KV cache of {capacity.num_blocks * capacity.block_size} tokens{states}"
        )

    def allocate(self, capacity: Capacity) -> None:
        """Replaces the cache, and adds to `capacity` the limits that the layers set on the scheduler."""
        states = self.network.states
        most = states.max_resumed_tokens if states else None
        self.capacity = structs.replace(
            capacity, rotary_limit=self.network.rotary_limit, max_resumed_tokens=most
        )
        self._allocate_cache()
        if states:
            states.allocate(capacity.num_states)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        shape = Shape.of(chunks, ())
        arrays = lay_out_tokens(chunks, shape), self._lay_out_states(chunks, shape)
        tokens, states = TransferBuffer(self.network.device).upload(*arrays)
        logits = self._run_network(
            chunks, tokens, self._cache.begin_step(chunks), group_states(arrays[1], states)
        )
        return logits[: sum(chunk.num_logits for chunk in chunks)].float()

    def estimate_step_bytes(self) -> int:
        """What the largest step takes on a GPU, unless it has been measured."""
        spec = self.context.spec
        return estimate_step_bytes(
            spec.engine, spec.max_seq_len, self.network.activation_bytes, self.vocab_size
        )

    def capture(self) -> bool:
        """Records small steps as graphs, and says whether it could. Every rank calls this."""
        return False

    def make_adaptable(self) -> Adaptable:
        """Every rank calls this, before the first step."""
        return LayerAdapters(self.network, self.forward)

    def view_cache(self) -> CacheRows:
        network, spec = self.network, self.context.spec
        if network.states:
            raise ImmovableError("it has recurrent layers, whose state cannot move")
        first_heads = network.find_first_heads()
        if not all(self.ranks.exchange(first_heads is not None)) or first_heads is None:
            raise ImmovableError("its key-value heads are not split plainly over the ranks")
        tensors = [
            (layer.window or 0, first_heads[index], tensor)
            for index, layer in enumerate(network.layers)
            for tensor in self._view_blocks(index)
        ]
        # Beside the checkpoint, these decide what is computed for a token.
        kind = f"{network.kernels.weight_dtype} {spec.engine.quantization} {spec.max_seq_len}"
        return CacheRows(kind, tensors, network.device, uses_numpy=network.device.type == "cpu")

    def _view_blocks(self, index: int) -> list[Tensor]:
        return self._cache.view_blocks(index)

    def _describe_path(self) -> str:
        return f"transformers' layers on {self.network.kernels.name} kernels"

    def _count_block_bytes(self, layer: AttentionLayer) -> int:
        if self._library:
            return NativeCache.block_bytes(layer, self._stored_dtype, self._library)
        return TorchCache.block_bytes(layer, self._stored_dtype)

    def _allocate_cache(self) -> None:
        network = self.network
        self._cache = (
            NativeCache(network.layers, self.capacity, self._stored_dtype, self._library)
            if self._library
            else TorchCache(network.layers, self.capacity, self._stored_dtype, network.device)
        )

    def _lay_out_states(self, chunks: Sequence[Chunk], shape: Shape) -> list[np.ndarray]:
        return self.network.states.lay_out(chunks, shape.tokens) if self.network.states else []

    def _run_network(
        self, chunks: Sequence[Chunk], tokens: Sequence[Tensor], attend: Attend, states: list[StateGroup]
    ) -> Tensor:
        """`tokens` are from `lay_out_tokens`."""
        token_ids, positions, is_long, logit_rows = tokens
        for_images = self._splicer.arguments(chunks, token_ids, positions) if self._splicer else {}
        return self.network.run(
            StepInputs(token_ids, positions, is_long, logit_rows, attend, states, for_images)
        )
