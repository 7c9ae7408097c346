"""Makes logprobs, and reads them out of tensors."""

import math
from collections.abc import Sequence

import torch

from stopline.deployments.engine.logits.draw import find_scale
from stopline.deployments.engine.logits.truncation import truncate
from stopline.deployments.messages import Logprob, Sampling


def process_logprobs(
    logits: torch.Tensor, samplings: Sequence[Sampling], drawn: torch.Tensor
) -> torch.Tensor:
    """Of the distributions that `draw` takes from these edited logits, which it leaves as they are.

    As in vLLM, a temperature of 0 scores like 1 with nothing cut off. The `drawn` ids stay possible, should
    a kernel have rounded the cut otherwise.
    """
    samplings = [each if each.temperature else Sampling() for each in samplings]
    scales = logits.new_tensor([[find_scale(each)] for each in samplings])
    exponents = (logits - logits.amax(-1, keepdim=True)).mul_(scales)
    weights = exponents.exp2()
    truncate(weights, logits, samplings)
    is_cut = (weights == 0).scatter_(1, drawn[:, None], False)
    return exponents.mul_(math.log(2)).masked_fill_(is_cut, -math.inf).log_softmax(-1)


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
