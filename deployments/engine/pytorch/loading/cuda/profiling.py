"""Finds the memory that is left for the KV cache, by running the largest step."""

import torch

from stopline.deployments.engine.pytorch.cache.layout import SHORT_TOKENS
from stopline.deployments.engine.pytorch.config import PyTorchSpec
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, NO_STATE, Chunk
from stopline.deployments.engine.scheduling.scheduler import MAX_LOGITS_PER_CHUNK
from stopline.deployments.messages.errors import StartupError

_NUM_TOP_LOGPROBS = 20


def measure_free_bytes(model: GeneralModel, spec: PyTorchSpec) -> int:
    """What a cache may take beside the model's graphs and the largest step with its sampling.

    It asks the driver while torch still holds what it reserved. So the answer covers fragmentation and the
    memory of NCCL, cuBLAS and the graphs themselves, which torch's own statistics miss.
    """
    assert model.sampler is not None
    torch.cuda.empty_cache()
    try:
        if has_state := model.capacity.num_states > 0:
            model.forward(make_widest_step(spec))
        logits = model.forward(make_largest_step(spec, has_state))
        model.sampler.rehearse(logits, _NUM_TOP_LOGPROBS)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "The weights leave no room for the largest step: lower max_batch_tokens or max_batch_size."
        ) from error
    torch.cuda.synchronize()
    free = torch.cuda.mem_get_info()[0]
    del logits
    torch.cuda.empty_cache()
    return free + model.cache_cost.measure(model.capacity)


def make_largest_step(spec: PyTorchSpec, has_state: bool) -> list[Chunk]:
    """As many sequences, tokens and rows of logits as the scheduler could give. All share one block."""
    engine = spec.engine
    num_tokens = engine.batch_tokens
    lengths = [1] * min(engine.max_batch_size, num_tokens)
    # Short chunks are padded to the longest of them, so one is as long as they can be.
    limits = [SHORT_TOKENS] + [spec.max_seq_len] * (len(lengths) - 1)
    for index, limit in [*enumerate(limits), (0, spec.max_seq_len)]:
        lengths[index] = min(limit, spec.max_seq_len, lengths[index] + num_tokens - sum(lengths))
    # Two prompts may be scored in one step, and every sequence may have a draft.
    num_rows = 2 * MAX_LOGITS_PER_CHUNK + len(lengths) * engine.max_draft_tokens
    chunks = []
    for length in lengths:
        extra = min(length - 1, num_rows)
        num_rows -= extra
        blocks = [0] * (length // BLOCK_SIZE + 1)
        chunks.append(Chunk([0] * length, 0, blocks, 1 + extra, state=(NO_STATE, 0) if has_state else None))
    return chunks


def make_widest_step(spec: PyTorchSpec) -> list[Chunk]:
    """As many prompts of one length as fit. A recurrent layer scans them together, and pads each."""
    num_tokens = spec.engine.batch_tokens
    count = max(1, min(spec.engine.max_batch_size, num_tokens // 2))
    length = min(num_tokens // count, spec.max_seq_len)
    return [Chunk([0] * length, 0, [0] * (length // BLOCK_SIZE + 1), 1, state=(NO_STATE, 0))] * count
