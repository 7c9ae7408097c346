"""Reads logprobs out of tensors."""

import math

import torch

from stopline.deployments.messages import Logprob


def look_up(logprobs: torch.Tensor, token_ids: list[int], num_top: int) -> list[Logprob]:
    """Each row's score for its token, with its likeliest tokens. Impossible ones are not among them."""
    values = logprobs.gather(1, torch.tensor(token_ids, device=logprobs.device)[:, None])[:, 0]
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    return [
        Logprob(value, [pair for pair in zip(top_ids, top_values, strict=True) if pair[1] > -math.inf])
        for value, top_ids, top_values in zip(
            values.tolist(), top.indices.tolist(), top.values.tolist(), strict=True
        )
    ]
