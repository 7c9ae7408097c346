"""How much of a rank's memory the KV cache gets, and how its pools share that."""

import math
from bisect import bisect_right
from typing import NamedTuple

from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.engine.pytorch.runtime.memory import show_bytes
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity
from stopline.deployments.messages.errors import StartupError

_DEFAULT_CPU_CACHE_BYTES = 2 * 2**30
_CPU_CACHE_SHARE = 0.8  # of the free memory, at most: activations and the rest of the graph need some
_FIXED_STEP_BYTES = 2**30  # one attention call, sampling, and the buffers of cuBLAS and NCCL
_BYTES_PER_LOGIT = 12  # in float32, and two copies for sampling
_BLOCKS_PER_STATE = 32  # a short conversation's
_MAX_EMPTY_BLOCKS = 2**17  # for a model whose layers all have a window or a state


class CacheCost(NamedTuple):
    """What a rank's cache costs."""

    block_bytes: dict[int | None, int]  # of one block in all the layers that have each window, or none
    state_bytes: int = 0  # of one sequence's recurrent state

    def measure(self, capacity: Capacity) -> int:
        blocks = sum(size * capacity.count(window) for window, size in self.block_bytes.items())
        return blocks + self.state_bytes * capacity.num_states


def estimate_step_bytes(
    engine: PyTorchConfig, max_seq_len: int, activation_bytes: int, vocab_size: int = 0
) -> int:
    """From one token's activations. On the plain path each token also has a byte of mask for each key."""
    num_tokens = engine.batch_tokens
    num_rows = min(num_tokens, engine.max_batch_size * (1 + engine.max_draft_tokens))
    logit_bytes = num_rows * vocab_size * _BYTES_PER_LOGIT
    return _FIXED_STEP_BYTES + num_tokens * (activation_bytes + max_seq_len) + logit_bytes


def plan_cache(
    engine: PyTorchConfig, max_seq_len: int, cost: CacheCost, step_bytes: int, free: int
) -> Capacity:
    """The size of a rank's cache, given the memory that the weights leave and what a step on a GPU takes."""

    def measure(scale: int, length: int = max_seq_len) -> int:
        return cost.measure(_shape_cache(engine, length, cost, scale))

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
    return _shape_cache(engine, max_seq_len, cost, scale)


def _shape_cache(engine: PyTorchConfig, max_seq_len: int, cost: CacheCost, scale: int) -> Capacity:
    """Each pool has `scale` blocks, but no fewer than one sequence needs and no more than a batch can use."""
    per_sequence, step = _count_blocks(max_seq_len), _count_blocks(engine.batch_tokens)
    num_sequences = _count_useful_sequences(engine)
    window_blocks = {}
    for window in filter(None, cost.block_bytes):
        reach = _count_blocks(window) + 1  # a window seldom begins with a block
        window_blocks[window] = max(min(per_sequence, reach + step), min(scale, num_sequences * reach + step))
    num_states = max(1, min(scale // min(_BLOCKS_PER_STATE, per_sequence), num_sequences))
    most = scale if cost.block_bytes.get(None) else min(num_sequences * per_sequence, _MAX_EMPTY_BLOCKS)
    return Capacity(max(per_sequence, most), window_blocks, num_states if cost.state_bytes else 0)


def _count_useful_sequences(engine: PyTorchConfig) -> int:
    """A full batch, and as many again for the prefixes that earlier requests left."""
    return engine.max_batch_size * (2 if engine.prefix_caching else 1)


def _count_blocks(num_tokens: int) -> int:
    return math.ceil(num_tokens / BLOCK_SIZE)
