"""Reads logprobs out of tensors."""

import math

import torch

from stopline.deployments.messages import Logprob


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
