"""Sizes a fleet by asking how many of the recent requests would have missed a target on so many groups.

A request is likely to miss if the pressure, as it arrived, exceeded the groups. Bursts thus count for as many
requests as they brought. How much pressure a group really bears is corrected by the misses that groups see.
"""

import math

import numpy as np

from stopline.deployments.fleet.scaling.pressure import Pressure
from stopline.deployments.fleet.scaling.sizing import Need
from stopline.deployments.fleet.scaling.work import WorkSample

# The gap between these shares of misses keeps the count from flapping.
_GROW_ABOVE, _SHRINK_BELOW = 0.06, 0.045
_STEEPNESS = 7  # of the odds of a miss, as a power of the pressure on one group
_FEW_REQUESTS = 20  # are added to any count, so that one unlucky pair orders no group

_SIZE_EVERY_S = 5.0
_NUM_MOMENTS = 4096
_LEARN_FROM_S = 1200.0
_LEAST_FACTOR, _USUAL_FACTOR, _MOST_FACTOR = 0.75, 0.9, 2.0
_CLEAR_WITHIN_S = 120.0  # for a backlog
_OVERLOAD_S, _AFTERMATH_S = 5.0, 30.0


class TargetSizing:
    def __init__(self) -> None:
        self._pressure = Pressure()
        # Of each moment: its time, pressure, open requests, arrivals, misses and groups.
        self._moments = np.full((6, _NUM_MOMENTS), -np.inf)
        self._num_moments = 0
        self._factor = _USUAL_FACTOR
        self._backlog_s = 0.0
        self._overloaded_at = self._disturbed_at = self._sized_at = -math.inf
        self._need = Need(1, 1, "")

    def size(self, work: WorkSample, ready: int, memory_s: float, now: float) -> Need:
        """For the requests of the last `memory_s`."""
        pressure = self._pressure.measure(work)
        backlog_s = self._backlog_s + work.places_s - ready * work.span_s
        self._backlog_s = (
            min(max(backlog_s, 0), 10 * _CLEAR_WITHIN_S * ready) if work.most_open > ready else 0
        )
        if self._backlog_s > _OVERLOAD_S * ready:
            self._overloaded_at = now
        if work.paused or self._overloaded_at == now:
            self._disturbed_at = now
        if work.arrived or work.missed:
            # The misses of a queue that an overload or a pause left say nothing of what a group bears.
            groups = ready if now > self._disturbed_at + _AFTERMATH_S else 0
            moment = now, pressure, work.most_open, work.arrived, work.missed, groups
            self._moments[:, self._num_moments % _NUM_MOMENTS] = moment
            self._num_moments += 1
        if now >= self._sized_at + min(_SIZE_EVERY_S, memory_s / 4):
            self._sized_at = now
            self._learn(now)
            self._need = self._find_need(memory_s, now)
        return self._need

    def _learn(self, now: float) -> None:
        is_telling = (self._moments[0] > now - _LEARN_FROM_S) & (self._moments[5] > 0)
        _, pressure, most_open, arrived, missed, groups = self._moments[:, is_telling]
        noise = _FEW_REQUESTS / 4 + 0.01 * arrived.sum()
        foreseen = arrived @ self._predict_misses(pressure, most_open, groups)
        factor = self._factor * ((missed.sum() + noise) / (foreseen + noise)) ** (0.5 / _STEEPNESS)
        factor += 0.005 * (_USUAL_FACTOR - factor)  # with no evidence, it drifts back
        self._factor = min(max(factor, _LEAST_FACTOR), _MOST_FACTOR)

    def _find_need(self, memory_s: float, now: float) -> Need:
        _, pressure, most_open, arrived, *_ = self._moments[:, self._moments[0] > now - memory_s]
        weights, shares = arrived / (arrived.sum() + _FEW_REQUESTS), dict[int, float]()

        def predict(groups: int) -> float:
            if groups not in shares:
                shares[groups] = weights @ self._predict_misses(pressure, most_open, groups)
            return shares[groups]

        def find_fewest(share: float, groups: int) -> int:
            while predict(groups) > share:
                groups += 1
            while groups > 1 and predict(groups - 1) <= share:
                groups -= 1
            return groups

        at_least = find_fewest(_GROW_ABOVE, self._need.at_least)
        enough = find_fewest(_SHRINK_BELOW, at_least)
        if self._overloaded_at == now:
            to_clear = math.ceil(self._pressure.settled + self._backlog_s / _CLEAR_WITHIN_S)
            if to_clear > at_least:
                return Need(to_clear, max(enough, to_clear), f"{self._backlog_s:.0f} s of work is waiting")
        reason = (
            f"of the {arrived.sum():.0f} requests of the last {memory_s:.0f} s, {1 - predict(at_least):.0%} "
            f"would have kept the targets on {at_least} group(s)"
        )
        if at_least > 1:
            reason += f", and {1 - predict(at_least - 1):.0%} on {at_least - 1}"
        return Need(at_least, enough, reason)

    def _predict_misses(
        self, pressure: np.ndarray, most_open: np.ndarray, groups: np.ndarray | int
    ) -> np.ndarray:
        """The chance at each moment. A request that has a group to itself gains nothing from more."""
        odds = (self._factor * pressure / groups) ** _STEEPNESS
        return np.where(most_open > groups, odds / (1 + odds), 0)
