"""Where a rank's model is loaded: what both implementations of `Model` start from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.ranks import Ranks, TorchRanks, join_ranks
from stopline.deployments.engine.scheduling.batch import Capacity
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate, takes_images


@dataclass(frozen=True)
class Site:
    spec: PyTorchSpec
    folder: Path
    ranks: Ranks
    device: torch.device
    free_bytes: int  # this rank's, before any rank began to load
    draft_block_bytes: int = 0  # what a draft model keeps under each block

    @property
    def takes_images(self) -> bool:
        return takes_images(self.spec.model, self.folder)

    def choose_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The precision of the weights, given the checkpoint's."""
        if self.spec.engine.dtype != "auto":
            return getattr(torch, self.spec.engine.dtype)
        if stored in (torch.float16, torch.bfloat16):
            return stored
        # float32 would leave the tensor cores idle.
        has_bfloat16 = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)
        return torch.bfloat16 if has_bfloat16 else torch.float32

    def plan_cache(self, needs: memory.Needs, weight_bytes: int, step_bytes: int = 0) -> Capacity:
        """The largest cache that every rank has room for. All ranks call this."""
        if self.draft_block_bytes:
            in_all = needs.block_bytes.get(None, 0) + self.draft_block_bytes
            needs = needs._replace(block_bytes=needs.block_bytes | {None: in_all})
        with self.ranks.failing_together():
            free = self.free_bytes - weight_bytes
            if self.device.type == "cuda" and self.spec.engine.has_adapters:
                free -= self.spec.engine.lora_memory
            own = memory.plan_cache(self.spec.engine, self.spec.max_seq_len, needs, step_bytes, free)
        return min(
            self.ranks.exchange(own),
            key=lambda each: (each.num_blocks, sum(each.window_blocks.values()), each.num_states),
        )

    def describe(self, model_type: str, dtype: torch.dtype, route: str, capacity: Capacity) -> str:
        states = f" and {capacity.num_states} state slots" if capacity.num_states else ""
        return (
            f"{model_type} in {str(dtype).removeprefix('torch.')} on {self.ranks.size} x {self.device.type}, "
            f"{route}, KV cache of {capacity.num_blocks * capacity.block_size} tokens{states}"
        )


def claim_site(spec: PyTorchSpec, comm: Any, needs_weights: bool) -> Site:
    """Every rank of the MPI communicator calls this."""
    ranks = join_ranks(comm)
    with ranks.failing_together():
        device = _claim_device(spec.engine, ranks)
        folder = locate(spec.model, weights=needs_weights)
        free = memory.free_bytes(device, ranks.local_size)
    if device.type == "cuda" and ranks.size > 1:
        ranks = TorchRanks(comm, "nccl")
        ranks.connect(device)
        free = memory.free_bytes(device, ranks.local_size)
    return Site(spec, folder, ranks, device, free)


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
