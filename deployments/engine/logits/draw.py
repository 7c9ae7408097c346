"""Chooses one token from each row of logits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from stopline.deployments.engine.logits.truncation import truncate
from stopline.deployments.messages import Sampling

NO_TOKEN = -1
Draw = Callable[[torch.Tensor, Sequence[Sampling], Sequence[int]], list[int]]  # as `draw_list`

GROUP_SIZE = 256
# Within these bounds scaling cannot make NaN (0 * inf), and beyond them nothing changes in float32.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e30
_unseeded = np.random.default_rng()


def draw(logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
    """A token id for each row, or `NO_TOKEN` where the row holds NaN or is all -inf.

    `positions` are the tokens' places in their answers. A seeded row's noise depends on nothing but its
    seed and position. The logits are left as they are.
    """
    logits = logits.float()
    peaks, token_ids = _find_peaks(logits)
    rows = [row for row, sampling in enumerate(samplings) if is_random(sampling)]
    if rows:
        chosen = slice(None) if len(rows) == len(samplings) else rows  # a slice copies nothing
        samplings = [samplings[row] for row in rows]
        weights = _weigh(logits[chosen], peaks[chosen], samplings)
        drawn = _race(weights, samplings, [positions[row] for row in rows])
        token_ids[chosen] = drawn.masked_fill_(token_ids[chosen] == NO_TOKEN, NO_TOKEN)
    return token_ids


def draw_list(logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> list[int]:
    return draw(logits, samplings, positions).tolist()


def is_random(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and sampling.top_k != 1


def find_scale(sampling: Sampling) -> float:
    """A token's weight is 2 to the power of its logit times this."""
    return math.log2(math.e) / min(max(sampling.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE)


def make_noise(samplings: Sequence[Sampling], positions: Sequence[int], num_groups: int) -> np.ndarray:
    """For each row, an Exp(1) number for each group of tokens and then for each place in a group."""
    times = np.empty((len(samplings), num_groups + GROUP_SIZE))
    for row, sampling, position in zip(times, samplings, positions, strict=True):
        _generator(sampling.seed, position).standard_exponential(out=row)
    return times


def _find_peaks(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's largest value, counting NaN, and its first index or, if it is not finite, `NO_TOKEN`."""
    if not logits.is_cpu:
        peaks, token_ids = logits.max(-1)
        return peaks, token_ids.masked_fill_(~peaks.isfinite(), NO_TOKEN)
    # torch's argmax is not vectorized on CPU; numpy's is many times faster.
    values = logits.numpy()
    best = values.argmax(-1)
    highest = values[np.arange(len(best)), best]
    best[~np.isfinite(highest)] = NO_TOKEN
    return torch.from_numpy(highest), torch.from_numpy(best)


def _weigh(logits: torch.Tensor, peaks: torch.Tensor, samplings: Sequence[Sampling]) -> torch.Tensor:
    """Probabilities relative to the likeliest token's, as `[rows, groups, GROUP_SIZE]` padded with zeros."""
    num_rows, vocab_size = logits.shape
    padded = logits.new_empty(num_rows, math.ceil(vocab_size / GROUP_SIZE) * GROUP_SIZE)
    padded[:, vocab_size:] = 0
    scales = logits.new_tensor([[find_scale(sampling)] for sampling in samplings])
    weights = torch.sub(logits, peaks[:, None], out=padded[:, :vocab_size]).mul_(scales).exp2_()
    truncate(weights, logits, samplings)
    return padded.view(num_rows, -1, GROUP_SIZE)


def _race(weights: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
    """Picks a group, then a token in it, each by the largest `weight / Exp(1)`.

    That is an exact draw for a few hundred random numbers rather than one per token. Unlike a search of
    the cumulative sum, it is all but immune to the rounding by which logits differ between batches.
    """
    num_rows, num_groups, _ = weights.shape
    noise = torch.from_numpy(make_noise(samplings, positions, num_groups)).to(weights.device)
    groups = (weights.sum(-1) / noise[:, :num_groups]).argmax(-1)
    members = weights[torch.arange(num_rows, device=weights.device), groups]
    return groups * GROUP_SIZE + (members / noise[:, num_groups:]).argmax(-1)


def _generator(seed: int | None, position: int) -> np.random.Generator:
    if seed is None:
        return _unseeded
    return np.random.Generator(np.random.Philox(key=position << 64 | seed % 2**64))
