"""The `Model` whose steps the host only queues: one copy of the inputs, then a graph or the launches."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.cache.cuda import DeviceCache
from stopline.deployments.engine.pytorch.cache.layout import SHORT_TOKENS, Shape, lay_out_tokens
from stopline.deployments.engine.pytorch.images.splicing import Splicer
from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer
from stopline.deployments.engine.pytorch.models.cuda.fusions import Fusions
from stopline.deployments.engine.pytorch.models.cuda.graphs import (
    CudaRecorder,
    Recorder,
    Run,
    capture,
    list_shapes,
)
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.pytorch.network.placing import walk_text_modules
from stopline.deployments.engine.pytorch.network.states import group_states
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.pytorch.runtime.transfer import TransferBuffer, count_bytes
from stopline.deployments.engine.pytorch.sampling.device import DeviceSampler
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Chunk


class CudaModel(GeneralModel):
    is_fused = True
    sampler: DeviceSampler

    def __init__(self, context: RankContext, network: Network, splicer: Splicer | None) -> None:
        engine = context.spec.engine
        self.cache_dtype = torch.uint8 if engine.kv_cache_dtype == "fp8" else network.dtype
        super().__init__(context, network, splicer)
        self.sampler = DeviceSampler(network.device, engine.max_batch_size * SHORT_TOKENS)
        self.graphs: Mapping[Shape, Run] = {}
        self._fusions = Fusions(list(dict.fromkeys(each for _, each in walk_text_modules(network.module))))
        self._eager_inputs = TransferBuffer(network.device)
        self._graph_inputs = TransferBuffer(network.device)
        self._graph_logits = torch.empty(0)

    def estimate_step_bytes(self) -> int:
        return 0

    def capture(self) -> bool:
        spec, device = self.context.spec, self.network.device
        shapes = list_shapes(
            spec.engine.max_batch_size, spec.engine.batch_tokens, spec.engine.max_draft_tokens
        )
        if self.network.states:  # their launches depend on the lengths of the chunks
            shapes = [shape for shape in shapes if shape.is_decode]
        num_tables = len(self._device_cache.windows) * spec.engine.max_batch_size
        fixed_bytes = max(count_bytes(*self._lay_out([], shape, is_eager=False)) for shape in shapes)
        self._graph_inputs = TransferBuffer(
            device, fixed_bytes + 4 * num_tables * (spec.max_seq_len // BLOCK_SIZE + 4)
        )
        self._graph_logits = torch.empty(max(shape.rows for shape in shapes), self.vocab_size, device=device)
        recorder = CudaRecorder() if device.type == "cuda" else Recorder()
        self.graphs = capture(shapes, self._prepare_graph, recorder, self.ranks)
        return bool(self.graphs)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        shape, num_rows = (
            Shape.of(chunks, self._device_cache.windows),
            sum(chunk.num_logits for chunk in chunks),
        )
        if padded := self._find_graph(chunks, shape):
            groups = self._lay_out(chunks, padded, is_eager=False)
            if count_bytes(*groups) <= len(self._graph_inputs):  # or the buffer would move
                self._graph_inputs.fill(*groups)
                self.graphs[padded]()
                return self._graph_logits[:num_rows]
        tensors = self._eager_inputs.upload(*self._lay_out(chunks, shape, is_eager=True))
        return self._run(shape, tensors, chunks)[:num_rows].float()

    def close(self) -> None:
        """NCCL cannot shut down while a graph holds one of its operations."""
        if self.network.device.type == "cuda":
            torch.cuda.synchronize()
        self.graphs = {}

    def _describe_path(self) -> str:
        parts = ["transformers' layers on Triton kernels"]
        parts += ["FlashAttention 3"] if self._device_cache.flash.layers else []
        parts += [f"{len(self.graphs)} graphs" if self.graphs else "no graphs"]
        parts += ["fp8 keys and values"] if self.cache_dtype == torch.uint8 else []
        return ", ".join(parts)

    def _count_block_bytes(self, layer: AttentionLayer) -> int:
        return DeviceCache.block_bytes(layer, self.cache_dtype)

    def _view_blocks(self, index: int) -> list[Tensor]:
        return self._device_cache.view_blocks(index)

    def _allocate_cache(self) -> None:
        self.close()  # the graphs hold the old one's addresses
        self._device_cache = DeviceCache(
            self.network.layers, self.capacity, self.cache_dtype, self.network.device
        )

    def _find_graph(self, chunks: Sequence[Chunk], shape: Shape) -> Shape | None:
        if any(chunk.adapter or chunk.image_rows for chunk in chunks):  # no graph has hooks or features
            return None
        return next((each for each in self.graphs if each.holds(shape)), None)

    def _lay_out(self, chunks: Sequence[Chunk], shape: Shape, is_eager: bool) -> list[list[np.ndarray]]:
        """The arrays that `_run` takes."""
        token_ids, *others = lay_out_tokens(chunks, shape)
        return [
            [*self.sampler.split(token_ids), *others],
            self._lay_out_states(chunks, shape),
            *self._device_cache.lay_out(chunks, shape, is_eager),
        ]

    def _prepare_graph(self, shape: Shape) -> Run:
        """A step of nothing but padding, which leaves the cache as it is."""
        tensors = self._graph_inputs.upload(*self._lay_out([], shape, is_eager=False))

        def run() -> None:
            self._graph_logits[: shape.rows].copy_(self._run(shape, tensors))

        return run

    def _run(self, shape: Shape, tensors: Sequence[list[Tensor]], chunks: Sequence[Chunk] = ()) -> Tensor:
        """A graph is given no chunks, since it must serve any."""
        (token_ids, draw_index, *others), states, *for_cache = tensors
        drawn = self.sampler.look_up(draw_index)
        self.ranks.sum(drawn)  # only rank 0 draws, so this tells the others
        attend = self._device_cache.begin_step(shape, *for_cache)
        groups = group_states(self._lay_out_states(chunks, shape), states)
        with self._fusions.applied() if self.is_fused else nullcontext():
            return self._run_network(chunks, [token_ids + drawn, *others], attend, groups)
