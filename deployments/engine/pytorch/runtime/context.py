"""What a rank has before it loads a model: the checkpoint's files, a device and the other ranks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stopline.deployments.engine.pytorch.config import PyTorchConfig, PyTorchSpec
from stopline.deployments.engine.pytorch.runtime.memory import free_bytes
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks, TorchRanks, join_ranks
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate, takes_images


@dataclass(frozen=True)
class RankContext:
    spec: PyTorchSpec
    folder: Path
    ranks: Ranks
    device: torch.device
    free_bytes: int  # this rank's, before any rank began to load

    @property
    def takes_images(self) -> bool:
        return takes_images(self.spec.model, self.folder)


def init_rank(spec: PyTorchSpec, comm: Any) -> RankContext:
    """Every rank of the MPI communicator calls this."""
    ranks = join_ranks(comm)
    with ranks.failing_together():
        device = _select_device(spec.engine, ranks)
        folder = locate(spec.model, weights=True)
        free = free_bytes(device, ranks.local_size)
    if device.type == "cuda" and ranks.size > 1:
        ranks = TorchRanks(comm, "nccl")
        ranks.connect(device)
        free = free_bytes(device, ranks.local_size)
    return RankContext(spec, folder, ranks, device, free)


def _select_device(engine: PyTorchConfig, ranks: Ranks) -> torch.device:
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
