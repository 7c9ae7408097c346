"""Top-k, top-p and min-p, in that order, as in transformers. Tokens that tie are kept or dropped together."""

from collections.abc import Sequence

import numpy as np
import torch

from stopline.deployments.messages import Sampling

# Ever larger heads of a distribution, as the least weight in each.
_WEIGHT_FLOORS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 0.0)


def truncate(weights: torch.Tensor, logits: torch.Tensor, samplings: Sequence[Sampling]) -> None:
    """Zeroes the weights of excluded tokens. Each row's largest weight is 1, and stays.

    Tokens are ranked by `logits`, since an extreme temperature rounds different weights to one value.
    """
    vocab_size = logits.shape[1]
    limits = {
        row: (min(sampling.top_k or vocab_size, vocab_size), sampling.top_p)
        for row, sampling in enumerate(samplings)
        if 0 < sampling.top_k < vocab_size or sampling.top_p < 1
    }
    if limits:
        (keep_head_by_scanning if logits.is_cpu else keep_head_by_sorting)(weights, logits, limits)
    for row, sampling in enumerate(samplings):
        if sampling.min_p > 0:
            torch.threshold_(weights[row], float(np.nextafter(np.float32(sampling.min_p), np.float32(0))), 0)


def keep_head_by_sorting(
    weights: torch.Tensor, logits: torch.Tensor, limits: dict[int, tuple[int, float]]
) -> None:
    """For a GPU, where one sort of the batch is cheap and reading a value back is not."""
    rows = list(limits)
    top_k = torch.tensor([[k] for k, _ in limits.values()], device=logits.device)
    top_p = logits.new_tensor([[p] for _, p in limits.values()])
    weights[rows] *= mark_head(weights[rows], logits[rows], top_k, top_p)


def mark_head(
    weights: torch.Tensor, logits: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor
) -> torch.Tensor:
    """The tokens to keep. The limits are columns."""
    ranked, order = logits.sort(descending=True)
    mass = (weights.gather(1, order) * (ranked >= ranked.gather(1, top_k - 1))).cumsum(1)
    last = torch.where(top_p < 1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True), top_k - 1)
    return logits >= ranked.gather(1, last)


def keep_head_by_scanning(
    weights: torch.Tensor, logits: torch.Tensor, limits: dict[int, tuple[int, float]]
) -> None:
    """For a CPU, where sorting a vocabulary takes as long as a small model's step."""
    for row, (top_k, top_p) in limits.items():
        row_weights = weights[row].numpy()
        kept = _find_head(row_weights, logits[row].numpy(), top_k, top_p)
        kept_weights = row_weights[kept]
        row_weights[:] = 0
        row_weights[kept] = kept_weights


def _find_head(weights: np.ndarray, logits: np.ndarray, top_k: int, top_p: float) -> np.ndarray:
    """The ids to keep. Only the smallest head that is sure to hold them all gets sorted."""
    has_top_k = top_k < len(weights)
    total = 0.0 if has_top_k else weights.sum()
    for floor in _WEIGHT_FLOORS:
        head = np.flatnonzero(weights >= floor)
        if len(head) >= top_k or (not has_top_k and weights[head].sum() > top_p * total):
            break
    if len(head) == 0:  # NaN
        return head
    if has_top_k and len(head) > top_k:
        head = head[logits[head] >= np.partition(logits[head], -top_k)[-top_k]]
    if top_p < 1:
        ranked = head[np.argsort(-logits[head])]
        mass = weights[ranked].cumsum(dtype=np.float64)
        last = np.searchsorted(mass[:-1], top_p * (mass[-1] if has_top_k else total))
        head = head[logits[head] >= logits[ranked[last]]]
    return head
