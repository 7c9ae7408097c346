"""The `Model` whose steps the host only queues: one copy of the inputs, then a graph or the launches."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.cuda.cache import DeviceCache
from stopline.deployments.engine.pytorch.cuda.fusions import Fusions
from stopline.deployments.engine.pytorch.cuda.graphs import Recorder, Run, capture, list_shapes
from stopline.deployments.engine.pytorch.cuda.layout import (
    SHORT_TOKENS,
    Shape,
    lay_out_states,
    lay_out_tokens,
)
from stopline.deployments.engine.pytorch.cuda.sampler import DeviceSampler
from stopline.deployments.engine.pytorch.cuda.transfer import Buffer, count_bytes
from stopline.deployments.engine.pytorch.general.model import count_needs
from stopline.deployments.engine.pytorch.general.network import Inputs, Network
from stopline.deployments.engine.pytorch.general.states import StateGroup
from stopline.deployments.engine.pytorch.images.splicing import Splicer
from stopline.deployments.engine.pytorch.images.store import Encode
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, NO_STATE, Capacity, Chunk


class CudaModel:
    """A chunk may end in one of `sampler`'s placeholders. Call `allocate` before the first step."""

    description: str
    capacity: Capacity
    _cache: DeviceCache

    def __init__(
        self, site: Site, network: Network, fusions: Fusions | None, splicer: Splicer | None
    ) -> None:
        engine, device = site.spec.engine, site.device
        self.network = network
        self.fusions = fusions
        self.vocab_size = network.vocab_size
        self.weight_bytes = network.weight_bytes
        self.cache_dtype = torch.uint8 if engine.kv_cache_dtype == "fp8" else network.dtype
        block_bytes = [DeviceCache.block_bytes(layer, self.cache_dtype) for layer in network.layers]
        self.needs = count_needs(network, block_bytes)
        self.block_bytes = sum(block_bytes)
        self.sampler = DeviceSampler(device, engine.max_batch_size * SHORT_TOKENS)
        self.graphs: Mapping[Shape, Run] = {}
        self.encode_image: Encode | None = None
        self._splicer = splicer
        self._site = site
        self._eager_inputs = Buffer(device)
        self._graph_inputs = Buffer(device)
        self._graph_logits = torch.empty(0)

    def describe(self) -> str:
        parts = [f"transformers' layers on Triton kernels{self.network.kernels.remark}"]
        parts += ["FlashAttention 3"] if self._cache.flash.layers else []
        parts += [f"{len(self.graphs)} graphs" if self.graphs else "no graphs"]
        parts += ["fp8 keys and values"] if self.cache_dtype == torch.uint8 else []
        model_type = self.network.module.config.model_type
        return self._site.describe(model_type, self.network.dtype, ", ".join(parts), self.capacity)

    def allocate(self, capacity: Capacity) -> None:
        """Replaces the cache, and so drops the graphs, which hold its addresses."""
        self.close()
        self.capacity = self.network.restrict(capacity)
        self._cache = DeviceCache(self.network.layers, capacity, self.cache_dtype, self._site.device)
        if self.network.states:
            self.network.states.allocate(capacity.num_states + 1)  # padding writes to the last

    def capture(self, recorder: Recorder) -> None:
        """Every rank calls this."""
        spec, device = self._site.spec, self._site.device
        shapes = list_shapes(
            spec.engine.max_batch_size, memory.count_batch_tokens(spec.engine), spec.engine.max_draft_tokens
        )
        if self.network.states:  # their launches depend on the lengths of the chunks
            shapes = [shape for shape in shapes if shape.is_decode]
        num_tables = len(self._cache.windows) * spec.engine.max_batch_size
        fixed_bytes = max(count_bytes(*self._lay_out([], shape, is_eager=False)) for shape in shapes)
        self._graph_inputs = Buffer(
            device, fixed_bytes + 4 * num_tables * (spec.max_seq_len // BLOCK_SIZE + 4)
        )
        self._graph_logits = torch.empty(max(shape.rows for shape in shapes), self.vocab_size, device=device)
        self.graphs = capture(shapes, self._prepare_graph, recorder, self._site.ranks)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        shape, num_rows = Shape.of(chunks, self._cache.windows), sum(chunk.num_logits for chunk in chunks)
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
        if self._site.device.type == "cuda":
            torch.cuda.synchronize()
        self.graphs = {}

    def _find_graph(self, chunks: Sequence[Chunk], shape: Shape) -> Shape | None:
        if any(chunk.adapter or chunk.image_rows for chunk in chunks):  # no graph has hooks or features
            return None
        return next((each for each in self.graphs if each.holds(shape)), None)

    def _lay_out(self, chunks: Sequence[Chunk], shape: Shape, is_eager: bool) -> list[list[np.ndarray]]:
        """The arrays that `_run` takes."""
        token_ids, *others = lay_out_tokens(chunks, shape)
        return [
            [*self.sampler.split(token_ids), *others],
            lay_out_states(chunks, shape, self.capacity.num_states) if self.network.states else [],
            *self._cache.lay_out(chunks, shape, is_eager),
        ]

    def _prepare_graph(self, shape: Shape) -> Run:
        """A step of nothing but padding, which leaves the cache as it is."""
        tensors = self._graph_inputs.upload(*self._lay_out([], shape, is_eager=False))

        def run() -> None:
            self._graph_logits[: shape.rows].copy_(self._run(shape, tensors))

        return run

    def _run(self, shape: Shape, tensors: Sequence[list[Tensor]], chunks: Sequence[Chunk] = ()) -> Tensor:
        """A graph is given no chunks, since it must serve any."""
        (token_ids, draw_index, positions, is_long, logit_rows), states, *for_cache = tensors
        drawn = self.sampler.look_up(draw_index)
        self._site.ranks.sum(drawn)  # only rank 0 draws, so this tells the others
        token_ids = token_ids + drawn
        inputs = Inputs(
            token_ids=token_ids,
            positions=positions,
            logit_rows=logit_rows,
            attend=self._cache.begin_step(shape, *for_cache),
            is_long=is_long if self.network.rotary_limit else None,
            state_groups=self._group_states(shape, states, chunks) if states else (),
            for_images=self._splicer.arguments(chunks, token_ids, positions) if self._splicer else {},
        )
        with self.fusions.applied() if self.fusions else nullcontext():
            return self.network.run(inputs)

    def _group_states(self, shape: Shape, tensors: list[Tensor], chunks: Sequence[Chunk]) -> list[StateGroup]:
        """From the arrays of `lay_out_states`."""
        resumed = {len(chunk.token_ids) for chunk in chunks if chunk.state and chunk.state[0] != NO_STATE}
        on_host = lay_out_states(chunks, shape, self.capacity.num_states)[::3]
        return [
            StateGroup(rows, read, write, tokens, is_fresh=bool(chunks) and rows.shape[1] not in resumed)
            for rows, read, write, tokens in zip(
                tensors[::3], tensors[1::3], tensors[2::3], on_host, strict=True
            )
        ]
