"""How much memory there is, and how much of it the KV cache gets."""

import math
from pathlib import Path

import psutil
import torch

from stopline.deployments.engine.pytorch.attention import BLOCK_SIZE
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.errors import StartupError

_DEFAULT_CPU_CACHE_BYTES = 2 * 2**30
_CPU_CACHE_SHARE = 0.8  # of the free memory, at most: activations and the rest of the graph need some
_DEFAULT_BATCH_TOKENS = {"cpu": 256, "cuda": 8192}
_FIXED_STEP_BYTES = 2**30  # one attention call, sampling, and the buffers of cuBLAS and NCCL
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
            f"A rank's weights take {_show(weight_bytes)}, but only {_show(max(free, 0))} is free for it: "
            "use a smaller model or precision, or more ranks on more devices."
        )


def count_batch_tokens(engine: PyTorchConfig) -> int:
    return engine.max_batch_tokens or _DEFAULT_BATCH_TOKENS[engine.device]


def count_blocks(
    engine: PyTorchConfig, max_seq_len: int, block_bytes: int, activation_bytes: int, free: int
) -> int:
    """The size of a rank's cache, given one token's activations and the memory that the weights leave."""
    per_sequence = math.ceil(max_seq_len / BLOCK_SIZE)
    sequence_bytes = per_sequence * block_bytes
    if engine.kv_cache_memory is not None:
        budget, remedy = int(engine.kv_cache_memory), "raise kv_cache_memory"
    elif engine.device == "cuda":
        budget, remedy = int(free * engine.kv_cache_fraction), "raise kv_cache_fraction"
        # A step that finds no memory breaks the group. Each token also has a byte of mask for each key.
        step_bytes = _FIXED_STEP_BYTES + count_batch_tokens(engine) * (activation_bytes + max_seq_len)
        if budget > free - step_bytes:
            budget, remedy = max(0, free - step_bytes), "lower max_batch_tokens"
    else:
        budget = min(max(_DEFAULT_CPU_CACHE_BYTES, sequence_bytes), int(free * _CPU_CACHE_SHARE))
        remedy = "free some memory"
    if budget < sequence_bytes:
        if budget >= block_bytes:
            remedy += f", or set max_seq_len={budget // block_bytes * BLOCK_SIZE} or less"
        raise StartupError(
            f"One sequence of {max_seq_len} tokens needs {_show(sequence_bytes)} of KV cache, "
            f"but a rank has {_show(budget)}: {remedy}."
        )
    # A full batch, and as much again for the prefixes that earlier requests left.
    useful = engine.max_batch_size * per_sequence * (2 if engine.prefix_caching else 1)
    num_blocks = min(budget // block_bytes, useful)
    if num_blocks * block_bytes > free:
        raise StartupError(
            f"kv_cache_memory is {_show(budget)}, but the weights leave a rank only {_show(free)}: lower it."
        )
    return num_blocks


def _show(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
