"""Loads the model on every rank, and runs each step on all of them."""

import sys
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.architectures import Architecture, find_architecture
from stopline.deployments.engine.pytorch.attention import BLOCK_SIZE
from stopline.deployments.engine.pytorch.batch import Chunk
from stopline.deployments.engine.pytorch.blueprint import read_blueprint
from stopline.deployments.engine.pytorch.checkpoint import Checkpoint, Weights
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.kernels import FbgemmKernels, Kernels
from stopline.deployments.engine.pytorch.linear import FbgemmLinear
from stopline.deployments.engine.pytorch.native.cache import NativeCache
from stopline.deployments.engine.pytorch.native.kernels import NativeKernels
from stopline.deployments.engine.pytorch.native.library import load_library
from stopline.deployments.engine.pytorch.native.stack import FusedStack, can_fuse
from stopline.deployments.engine.pytorch.parameters import Parameters
from stopline.deployments.engine.pytorch.ranks import Ranks, TorchRanks, join_ranks
from stopline.deployments.engine.pytorch.sharding import Shard
from stopline.deployments.errors import StartupError
from stopline.deployments.model.files import locate, read_json

_STEP = msgspec.msgpack.Decoder(list[Chunk] | None)  # None ends the group


class Runner:
    """One rank's part of the model. On rank 0 it is the scheduler's `Model`; the others `follow`."""

    block_size = BLOCK_SIZE

    def __init__(self, folder: Path, parameters: Parameters, num_blocks: int, ranks: Ranks) -> None:
        blueprint, kernels, shard = parameters.blueprint, parameters.kernels, parameters.shard
        self.num_blocks = num_blocks
        self.vocab_size = blueprint.vocab_size
        self.weight_bytes = parameters.num_bytes
        self.block_bytes = kernels.block_bytes(shard)
        self._ranks = ranks
        self._vocabulary_sizes = shard.vocabulary_sizes
        self._softcap = blueprint.config.get("final_logit_softcapping")
        cache = kernels.cache(shard, num_blocks)
        if isinstance(cache, NativeCache) and can_fuse(blueprint):
            self._compute, route = FusedStack(parameters, cache, ranks).forward, "fused"
        else:
            from stopline.deployments.engine.pytorch.decoder import Decoder  # brings in transformers

            self._compute, route = Decoder(folder, parameters, cache, ranks).forward, "transformers'"
        precision = str(kernels.weight_dtype).removeprefix("torch.")
        self.description = (
            f"{blueprint.config['model_type']} in {precision} on {ranks.size} x {kernels.device.type}, "
            f"{route} layers on {kernels.name} kernels, KV cache of {num_blocks * BLOCK_SIZE} tokens"
        )

    def forward(self, chunks: list[Chunk]) -> Tensor:
        self._announce(chunks)
        logits = self._run(chunks).float()
        if self._softcap:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        return logits

    def close(self) -> None:
        self._announce(None)

    def follow(self) -> None:
        """Runs rank 0's steps until it closes."""
        while (chunks := _STEP.decode(self._ranks.listen())) is not None:
            self._run(chunks)

    def _announce(self, chunks: list[Chunk] | None) -> None:
        if self._ranks.size > 1:
            self._ranks.announce(msgspec.msgpack.encode(chunks))

    # Not inference mode: the caller could not edit the logits outside it.
    @torch.no_grad()
    def _run(self, chunks: list[Chunk]) -> Tensor:
        return self._ranks.join_columns(self._compute(chunks), self._vocabulary_sizes)


def load_model(spec: PyTorchSpec, comm: Any = None, weights: Weights | None = None) -> Runner:
    """Every rank of the MPI communicator calls this. A `StartupError` on one is raised on all.

    `weights` stand in for the checkpoint's.
    """
    engine = spec.engine
    ranks = join_ranks(comm)
    with ranks.failing_together():
        device = _claim_device(engine, ranks)
        folder = locate(spec.model, weights=weights is None)
        architecture = find_architecture(read_json(folder / "config.json"), ranks.size, spec.max_seq_len)
        weights = weights or Checkpoint(folder)
        weight_dtype = _choose_dtype(engine, architecture, weights)
        free = memory.free_bytes(device, ranks.local_size)
    # Every rank has now measured the free memory, and none has begun to fill it.
    if device.type == "cuda" and ranks.size > 1:
        ranks = TorchRanks(comm, "nccl")
    kernels = _choose_kernels(device, weight_dtype, ranks)
    with ranks.failing_together():
        may_fuse = isinstance(kernels, NativeKernels) and architecture.fusion is not None
        apart = may_fuse and "transformers.modeling_utils" not in sys.modules
        blueprint = read_blueprint(folder, apart) if ranks.rank == 0 else None
    blueprint = ranks.exchange(blueprint)[0]
    assert blueprint is not None
    with ranks.failing_together():
        find_architecture(blueprint.config, ranks.size, spec.max_seq_len)  # again, with the defaults
        parameters = Parameters(blueprint, architecture, Shard(blueprint, ranks.rank, ranks.size), kernels)
        memory.check_weights_fit(parameters.num_bytes, free)
        block_bytes = kernels.block_bytes(parameters.shard)
        num_blocks = memory.count_blocks(
            engine, spec.max_seq_len, block_bytes, parameters.activation_bytes, free - parameters.num_bytes
        )
        parameters.load(weights)
    return Runner(folder, parameters, min(ranks.exchange(num_blocks)), ranks)


def _claim_device(engine: PyTorchConfig, ranks: Ranks) -> torch.device:
    if engine.device != "cuda":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError("device=cuda, but PyTorch finds no GPU on this node: set device=cpu.")
    if ranks.local_size > torch.cuda.device_count():
        raise StartupError(
            f"{ranks.local_size} ranks share a node with {torch.cuda.device_count()} GPUs: "
            "lower tensor_parallel_size or ranks_per_node."
        )
    torch.cuda.set_device(ranks.local_rank)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and every step has a new one
    return torch.device("cuda", ranks.local_rank)


def _choose_kernels(device: torch.device, weight_dtype: torch.dtype, ranks: Ranks) -> Kernels:
    if device.type == "cpu":
        library = load_library()
        # On every node or on none, since the fused stack sums padded rows.
        if all(ranks.exchange(library is not None)) and library:
            return NativeKernels(weight_dtype, library)
        if weight_dtype.itemsize == 2 and FbgemmLinear.is_available():
            return FbgemmKernels(device, weight_dtype)
    return Kernels(device, weight_dtype)


def _choose_dtype(engine: PyTorchConfig, architecture: Architecture, weights: Weights) -> torch.dtype:
    if engine.quantization == "int8":
        return torch.int8
    if engine.dtype != "auto":
        return getattr(torch, engine.dtype)
    stored = weights.dtype(f"{architecture.layers}.0.{next(iter(architecture.split_inputs))}.weight")
    return stored if stored in (torch.float16, torch.bfloat16) else torch.float32
