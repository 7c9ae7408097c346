"""How much memory there is, and how much of it the KV cache gets."""

import math
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity
from stopline.deployments.messages.errors import StartupError

_DEFAULT_CPU_CACHE_BYTES = 2 * 2**30
_CPU_CACHE_SHARE = 0.8  # of the free memory, at most: activations and the rest of the graph need some
_DEFAULT_BATCH_TOKENS = {"cpu": 256, "cuda": 8192}
_FIXED_STEP_BYTES = 2**30  # one attention call, sampling, and the buffers of cuBLAS and NCCL
_BYTES_PER_LOGIT = 12  # in float32, and two copies for sampling
_BLOCKS_PER_STATE = 32  # a short conversation's
_MAX_EMPTY_BLOCKS = 2**17  # for a model whose layers all have a window or a state
_CGROUP = Path("/sys/fs/cgroup")


class Needs(NamedTuple):
    """What a rank's cache costs."""

    block_bytes: dict[int | None, int]  # of one block in all the layers that have each window, or none
    state_bytes: int = 0  # of one sequence's recurrent state

    def measure(self, capacity: Capacity) -> int:
        blocks = sum(size * capacity.count(window) for window, size in self.block_bytes.items())
        return blocks + self.state_bytes * capacity.num_states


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


def count_batch_tokens(engine: PyTorchConfig) -> int:
    return engine.max_batch_tokens or _DEFAULT_BATCH_TOKENS[engine.device]


def estimate_step_bytes(
    engine: PyTorchConfig, max_seq_len: int, activation_bytes: int, vocab_size: int = 0
) -> int:
    """From one token's activations. On the plain path each token also has a byte of mask for each key."""
    num_tokens = count_batch_tokens(engine)
    num_rows = min(num_tokens, engine.max_batch_size * (1 + engine.max_draft_tokens))
    logit_bytes = num_rows * vocab_size * _BYTES_PER_LOGIT
    return _FIXED_STEP_BYTES + num_tokens * (activation_bytes + max_seq_len) + logit_bytes


def plan_cache(engine: PyTorchConfig, max_seq_len: int, needs: Needs, step_bytes: int, free: int) -> Capacity:
    """The size of a rank's cache, given the memory that the weights leave and what a step on a GPU takes."""

    def measure(scale: int, length: int = max_seq_len) -> int:
        return needs.measure(_shape_cache(engine, length, needs, scale))

    per_sequence = _count_blocks(max_seq_len)
    if engine.kv_cache_memory is not None:
        budget, remedy = int(engine.kv_cache_memory), "raise kv_cache_memory"
    elif engine.device == "cuda":
        budget, remedy = int(free * engine.kv_cache_fraction), "raise kv_cache_fraction"
        if budget > free - step_bytes:  # a step that finds no memory breaks the group
            budget, remedy = max(0, free - step_bytes), "lower max_batch_tokens"
    else:
        budget = min(max(_DEFAULT_CPU_CACHE_BYTES, measure(per_sequence)), int(free * _CPU_CACHE_SHARE))
        remedy = "free some memory"
    if budget < measure(0):
        lengths = range(BLOCK_SIZE, max_seq_len, BLOCK_SIZE)
        if num_fitting := bisect_right(lengths, budget, key=lambda length: measure(0, length)):
            remedy += f", or set max_seq_len={lengths[num_fitting - 1]} or less"
        raise StartupError(
            f"One sequence of {max_seq_len} tokens needs {show_bytes(measure(0))} of KV cache, "
            f"but a rank has {show_bytes(max(budget, 0))}: {remedy}."
        )
    scales = range(_count_useful_sequences(engine) * per_sequence + 1)
    scale = bisect_right(scales, budget, key=measure) - 1
    if measure(scale) > free:
        raise StartupError(
            f"kv_cache_memory is {show_bytes(budget)}, but the weights leave a rank only "
            f"{show_bytes(free)}: lower it."
        )
    return _shape_cache(engine, max_seq_len, needs, scale)


def _shape_cache(engine: PyTorchConfig, max_seq_len: int, needs: Needs, scale: int) -> Capacity:
    """Each pool has `scale` blocks, but no fewer than one sequence needs and no more than a batch can use."""
    per_sequence, step = _count_blocks(max_seq_len), _count_blocks(count_batch_tokens(engine))
    num_sequences = _count_useful_sequences(engine)
    window_blocks = {}
    for window in filter(None, needs.block_bytes):
        reach = _count_blocks(window) + 1  # a window seldom begins with a block
        window_blocks[window] = max(min(per_sequence, reach + step), min(scale, num_sequences * reach + step))
    num_states = max(1, min(scale // min(_BLOCKS_PER_STATE, per_sequence), num_sequences))
    most = scale if needs.block_bytes.get(None) else min(num_sequences * per_sequence, _MAX_EMPTY_BLOCKS)
    return Capacity(max(per_sequence, most), window_blocks, num_states if needs.state_bytes else 0)


def _count_useful_sequences(engine: PyTorchConfig) -> int:
    """A full batch, and as many again for the prefixes that earlier requests left."""
    return engine.max_batch_size * (2 if engine.prefix_caching else 1)


def _count_blocks(num_tokens: int) -> int:
    return math.ceil(num_tokens / BLOCK_SIZE)


def show_bytes(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"
