"""Makes logprobs, and reads them out of tensors."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from stopline.deployments.engine.logits.draw import find_scale
from stopline.deployments.engine.logits.truncation import mark_head, truncate
from stopline.deployments.messages import Logprob, Sampling


def process_logprobs(logits: torch.Tensor, sampling: Sampling, drawn_id: int) -> torch.Tensor:
    """Of the distribution that `draw` takes from one row of edited logits, which it leaves as it is."""
    sampling, logits = _as_scored(sampling), logits[None]
    exponents = (logits - logits.max()).mul_(find_scale(sampling))
    weights = exponents.exp2()
    truncate(weights, logits, [sampling])
    return _normalize(exponents, weights > 0, torch.tensor([drawn_id], device=logits.device))[0]


def pack_distributions(samplings: Sequence[Sampling], vocab_size: int) -> np.ndarray:
    """The table that `process_batch` takes."""
    rows = [
        (find_scale(each), min(each.top_k or vocab_size, vocab_size), each.top_p, each.min_p)
        for each in map(_as_scored, samplings)
    ]
    return np.array(rows, np.float32)


def process_batch(logits: torch.Tensor, table: torch.Tensor, drawn_ids: torch.Tensor) -> torch.Tensor:
    """`process_logprobs` of many rows, with no copy to the device or from it."""
    scale, top_k, top_p, min_p = table.split(1, dim=1)
    exponents = (logits - logits.amax(-1, keepdim=True)).mul_(scale)
    weights = exponents.exp2()
    is_kept = mark_head(weights, logits, top_k.long(), top_p) & (weights >= min_p) & (weights > 0)
    return _normalize(exponents, is_kept, drawn_ids)


def _as_scored(sampling: Sampling) -> Sampling:
    """As in vLLM, a temperature of 0 scores like 1 with nothing cut off."""
    return sampling if sampling.temperature else Sampling()


def _normalize(exponents: torch.Tensor, is_kept: torch.Tensor, drawn_ids: torch.Tensor) -> torch.Tensor:
    is_kept.scatter_(1, drawn_ids[:, None], True)  # a kernel may have rounded the cut otherwise
    return exponents.mul_(math.log(2)).masked_fill_(~is_kept, -math.inf).log_softmax(-1)


def look_up(logprobs: torch.Tensor, token_ids: list[int], num_top: int) -> list[Logprob]:
    """Each row's score and rank for its token, with its likeliest tokens. Impossible ones are left out."""
    values = logprobs.gather(1, torch.tensor(token_ids, device=logprobs.device)[:, None])
    ranks = (logprobs >= values).sum(1, dtype=torch.int32)  # last among equals, so none shares a listed one's
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    return [
        Logprob(value, [pair for pair in zip(top_ids, top_values, strict=True) if pair[1] > -math.inf], rank)
        for value, rank, top_ids, top_values in zip(
            values[:, 0].tolist(), ranks.tolist(), top.indices.tolist(), top.values.tolist(), strict=True
        )
    ]
