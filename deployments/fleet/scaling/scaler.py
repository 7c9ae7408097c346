"""Decides how many replicas a deployment has. It has no Ray and no clock."""

import math
from collections import deque
from typing import NamedTuple

from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.sizing import LEAST_MEAN_S, Need, RequestSizing, TargetSizing
from stopline.deployments.fleet.scaling.work import WorkSample


class Census(NamedTuple):
    ready: int
    ordered: int  # those that are starting count too
    queued: float = 0  # requests that wait for a first replica


class Decision(NamedTuple):
    groups: int
    reason: str
    at: float


class Scaler:
    """Have it `hear` each replica's samples, and `decide` about once a second."""

    def __init__(self, rules: ScalingRules) -> None:
        self.rules = rules
        self.last: Decision | None = None  # that changed the count
        self._by_requests, self._by_targets = RequestSizing(), TargetSizing()
        self._heard: deque[WorkSample] = deque(maxlen=100_000)
        self._count = 0
        self._decided_at: float | None = None
        self._short_since: float | None = None
        self._kept_until = self._active_until = -math.inf

    def set_rules(self, rules: ScalingRules) -> None:
        if rules != self.rules:
            self.rules, self._decided_at = rules, None

    def hear(self, sample: WorkSample) -> None:
        """A replica with no open request need say nothing. Any sample keeps the last replica."""
        self._heard.append(sample)

    def decide(self, census: Census, now: float, max_useful: float = math.inf) -> int:
        """It grows to no more than `max_useful`, unless `min_replicas` says so."""
        rules = self.rules
        # Serve starts a first replica unasked, and goes back to the fewest at a redeploy.
        if self._decided_at is None or census.ordered > self._count:
            self._count = max(self._count, census.ordered)
            self._kept_until = now + rules.downscale_delay_s
        if self._heard or census.queued:
            self._active_until = now + max(rules.downscale_delay_s, LEAST_MEAN_S)
        if need := self._size(census, now):
            self._follow(need, census, now, int(min(rules.max_replicas, max_useful)))
        if self._count < rules.min_replicas:
            self._change(rules.min_replicas, f"min_replicas is {rules.min_replicas}", now)
        if self._count > rules.max_replicas:
            self._change(rules.max_replicas, f"max_replicas is {rules.max_replicas}", now)
        return self._count

    def _size(self, census: Census, now: float) -> Need | None:
        before, self._decided_at = self._decided_at, now
        sample = WorkSample(*map(sum, zip(*self._heard, strict=True)))
        self._heard.clear()
        if before is None or now <= before:
            return None
        rules, span_s = self.rules, now - before
        if rules.target_requests:
            open_requests = sample.open_s / span_s + census.queued
            return self._by_requests.size(open_requests, rules.target_requests, rules, now)
        return self._by_targets.size(sample, span_s, census.ready, rules, now)

    def _follow(self, need: Need, census: Census, now: float, most: int) -> None:
        rules, is_active = self.rules, now <= self._active_until
        if census.queued and not self._count and most:
            self._change(1, "a request waits", now)
        elif is_active and min(need.at_least, most) > self._count:
            self._short_since = now if self._short_since is None else self._short_since
            if now - self._short_since >= rules.upscale_delay_s:
                self._change(min(need.at_least, most), need.reason, now)
            return
        elif now >= self._kept_until and not is_active:
            self._change(rules.min_replicas, f"no request came for {rules.downscale_delay_s:g} s", now)
        elif now >= self._kept_until and (enough := max(need.enough, rules.min_replicas, 1)) < self._count:
            self._change(enough, need.reason, now)
        self._short_since = None

    def _change(self, count: int, reason: str, now: float) -> None:
        if count > self._count:
            self._kept_until = now + self.rules.downscale_delay_s
        if count != self._count:
            self.last = Decision(count, f"from {self._count} to {count}: {reason}", now)
        self._count, self._short_since = count, None
