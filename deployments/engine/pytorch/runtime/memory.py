"""How much memory a rank has."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

from stopline.deployments.messages.errors import StartupError

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device, num_local_ranks: int) -> int:
    """What one rank may take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    limit = _CGROUP / "memory.max"
    if limit.exists() and (limit_text := limit.read_text().strip()) != "max":
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int(limit_text) - int(used["anon"]) - int(used["shmem"]))
    return free // num_local_ranks


def check_weights_fit(weight_bytes: int, free: int) -> None:
    if weight_bytes > free:
        raise StartupError(
            f"A rank's weights take {show_bytes(weight_bytes)}, but only {show_bytes(max(free, 0))} is free "
            "for it: use a smaller model or precision, or more ranks on more devices."
        )


def reserve(shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    """Zeros. In main memory they take up none until they are written.

    They lie in huge pages, since a step reads far more of the weights and the cache than small ones can map.
    """
    if device is not None and device.type != "cpu":
        return torch.zeros(*shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


def show_bytes(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


def narrow(values: Tensor) -> Tensor:
    """In 16 bits, if they hold these float32 values exactly."""
    narrower = (values.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrower if each.float().equal(values)), values)
