"""How many replicas the recent load needs."""

import math
from collections import deque
from typing import NamedTuple

from stopline.deployments.fleet.scaling.rules import ScalingRules

# Open requests are averaged for as long as they must last to count, within these bounds.
LEAST_MEAN_S, _MOST_MEAN_S = 3.0, 30.0


class Need(NamedTuple):
    at_least: int  # with fewer, grow
    enough: int  # with more, shrink
    reason: str


class RequestSizing:
    """By open requests."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque()
        self._peaks: deque[tuple[float, float]] = deque()  # of the means; each is higher than all later ones

    def size(self, open_requests: float, target: float, rules: ScalingRules, now: float) -> Need:
        recent, peaks = self._recent, self._peaks
        recent.append((now, open_requests))
        while recent[0][0] <= now - min(max(rules.upscale_delay_s, LEAST_MEAN_S), _MOST_MEAN_S):
            recent.popleft()
        mean = sum(count for _, count in recent) / len(recent)
        while peaks and peaks[-1][1] <= mean:
            peaks.pop()
        peaks.append((now, mean))
        while peaks[0][0] < now - rules.downscale_delay_s:
            peaks.popleft()
        reason = f"{mean:.0f} requests are open, lately up to {peaks[0][1]:.0f}, and the target is {target:g}"
        return Need(math.ceil(mean / target), math.ceil(peaks[0][1] / target), reason)
