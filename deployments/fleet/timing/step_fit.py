"""Fits a step model to a group's own steps as they run."""

import itertools

import numpy as np

from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.messages.reports import Timing

_NUM_PRICES = 5
_SUBSETS = np.array(list(itertools.product((0.0, 1.0), repeat=_NUM_PRICES))[1:])
_MEMORY_STEPS = 32  # of one kind; older ones fade
_KEPT_WEIGHT, _LEAST_WEIGHT = 0.7, 1e-4  # of a kind, after each ten seconds of steps
_MAX_SURPRISE = 2.0  # a pause of the process, or a kernel's first run, is no price of the work
_BASE_TOKENS = 64  # take about as long as an empty step, to a factor of five on any hardware
_SIMPLER_BY = 1e-9  # prices that the steps cannot tell apart go to the plainer kind of work


class StepFit:
    """Least squares on relative errors, with no negative price.

    Steps are averaged by kind: the powers of two in their loads. A million small decoding steps then weigh
    little more than the few long prompts, which are remembered however long ago they came.
    """

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, ...], list[float]] = {}  # count, seconds, then the mean load
        self._model: StepModel | None = None
        self._num_steps = self._num_fitted = 0
        self._has_new_kind = False
        self._unfitted_s = self._unfaded_s = 0.0

    def add(self, timing: Timing) -> None:
        load, steps = timing.load, timing.steps
        if timing.seconds <= 0 or not any(load):
            return
        tokens, pairs, sequences, context = (each / steps for each in load)
        seconds = timing.seconds / steps
        kind = (
            int(tokens).bit_length(),
            int(pairs).bit_length() // 2,
            int(sequences).bit_length(),
            int(context).bit_length() // 2,
        )
        self._num_steps += steps
        self._unfitted_s += timing.seconds
        self._unfaded_s += timing.seconds
        if self._unfaded_s > 10:
            self._unfaded_s = 0.0
            for each in self._kinds.values():
                each[0] = max(each[0] * _KEPT_WEIGHT, _LEAST_WEIGHT)
        if (mean := self._kinds.get(kind)) is None:
            self._kinds[kind] = [1, seconds, tokens, pairs, sequences, context]
            self._has_new_kind = True
            return
        mean[0] = count = min(mean[0] + 1, _MEMORY_STEPS)
        seconds = min(seconds, mean[1] * _MAX_SURPRISE * 2)
        for place, value in enumerate((seconds, tokens, pairs, sequences, context), 1):
            mean[place] += (value - mean[place]) / count

    @property
    def model(self) -> StepModel | None:
        """Solved again as the steps double in number, and then after each ten seconds of them."""
        is_young = self._has_new_kind and self._unfitted_s > len(self._kinds) / 100
        if self._num_steps > 2 * self._num_fitted or self._unfitted_s > 10 or is_young:
            self._model = _solve(np.array(list(self._kinds.values())))
            self._num_fitted, self._unfitted_s, self._has_new_kind = self._num_steps, 0.0, False
        return self._model


def _solve(kinds: np.ndarray) -> StepModel:
    if len(kinds) == 1 and (tokens := kinds[0, 2]):  # until a second kind tells the constant from the price
        kinds = np.array([kinds[0], [1, kinds[0, 1] * _BASE_TOKENS / (_BASE_TOKENS + tokens), 0, 0, 0, 0]])
    counts, seconds = kinds[:, 0], kinds[:, 1]
    rows = np.column_stack([np.ones(len(kinds)), kinds[:, 2:]]) / seconds[:, None]
    scales = np.maximum(np.abs(rows).max(axis=0), 1e-12)
    rows /= scales
    weights = np.sqrt(counts)
    prices = _solve_nonnegative(rows, weights)
    errors = np.abs(np.log(np.maximum(rows @ prices, 1e-9)))
    if errors.max() > np.log(_MAX_SURPRISE):
        prices = _solve_nonnegative(rows, weights / (1 + (errors / np.log(_MAX_SURPRISE)) ** 4))
    return StepModel.from_prices((1000 * prices / scales).tolist())


def _solve_nonnegative(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The prices for which each row comes nearest to 1. With five, every choice of zeros can be tried."""
    weighted = rows.T * (weights / weights.sum())
    gram, moments = weighted @ rows, weighted.sum(axis=1)
    grams = gram * _SUBSETS[:, :, None] * _SUBSETS[:, None, :] + 1e-13 * np.eye(_NUM_PRICES)
    candidates = np.maximum(np.linalg.solve(grams, (moments * _SUBSETS)[:, :, None])[:, :, 0], 0)
    errors = ((candidates @ gram) * candidates).sum(axis=1) - 2 * candidates @ moments
    best: np.ndarray = candidates[np.argmin(errors + _SIMPLER_BY * _SUBSETS @ (1.0, 1.1, 1.3, 1.2, 1.4))]
    return best
