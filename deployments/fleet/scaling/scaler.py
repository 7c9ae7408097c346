"""Decides how many replicas a deployment has. It has no Ray and no clock."""

import math
from typing import NamedTuple

from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.sizing import LEAST_MEAN_S, Need, RequestSizing
from stopline.deployments.fleet.scaling.target_sizing import TargetSizing
from stopline.deployments.fleet.scaling.work import WorkSample, merge_samples

_UNPRICED_TARGET = 48  # open requests, for groups that have not yet timed a step
_MAX_UNREAD = 30
_MAX_PATIENCE = 8.0


class DeploymentSize(NamedTuple):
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
        self._heard: dict[str, list[WorkSample]] = {}
        self._patience = 1.0  # times `downscale_delay_s`
        self._shrunk_at = self._regretted_at = -math.inf
        self._count = 0
        self._decided_at: float | None = None
        self._short_since: float | None = None
        self._kept_until = self._active_until = -math.inf

    def set_rules(self, rules: ScalingRules) -> None:
        if rules != self.rules:
            self.rules, self._decided_at = rules, None

    def hear(self, replica: str, sample: WorkSample) -> None:
        """A replica with no open request need say nothing. Any sample keeps the last replica."""
        self._heard[replica] = [*self._heard.get(replica, ())[-_MAX_UNREAD:], sample]

    def decide(self, counts: DeploymentSize, now: float, max_useful: float = math.inf) -> int:
        """It grows to no more than `max_useful`, unless `min_replicas` says so."""
        rules = self.rules
        # Serve starts a first replica unasked.
        if self._decided_at is None or counts.ordered > self._count:
            self._count = max(self._count, counts.ordered)
            self._kept_until = now + rules.downscale_delay_s
        if self._heard or counts.queued:
            self._active_until = now + max(rules.downscale_delay_s, LEAST_MEAN_S)
        if need := self._size(counts, now):
            self._follow(need, counts, now, int(min(rules.max_replicas, max_useful)))
        if self._count < rules.min_replicas:
            self._change(rules.min_replicas, f"min_replicas is {rules.min_replicas}", now)
        if self._count > rules.max_replicas:
            self._change(rules.max_replicas, f"max_replicas is {rules.max_replicas}", now)
        return self._count

    def _size(self, counts: DeploymentSize, now: float) -> Need | None:
        before, self._decided_at = self._decided_at, now
        heard, self._heard = self._heard, {}
        if before is None or now <= before:
            return None
        rules, work = self.rules, merge_samples(heard.values(), now - before)
        if work.paused:
            self._kept_until = now + max(rules.downscale_delay_s, LEAST_MEAN_S)
        is_unpriced = work.open_s and not work.most_open
        if target := rules.target_requests or (is_unpriced and _UNPRICED_TARGET):
            open_requests = work.open_s / work.span_s + counts.queued
            return self._by_requests.size(open_requests, target, rules, now)
        memory_s = max(rules.downscale_delay_s * self._patience, rules.upscale_delay_s + LEAST_MEAN_S)
        return self._by_targets.size(work, counts.ready, memory_s, now)

    def _follow(self, need: Need, counts: DeploymentSize, now: float, most: int) -> None:
        rules, is_active = self.rules, now <= self._active_until
        if counts.queued and not self._count and most:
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
        self._learn_patience(count, now)
        if count != self._count:
            self.last = Decision(count, f"from {self._count} to {count}: {reason}", now)
        self._count, self._short_since = count, None

    def _learn_patience(self, count: int, now: float) -> None:
        """Load that returns soon after a shrink will do so again, so it is then remembered for longer."""
        memory_s = self.rules.downscale_delay_s * self._patience
        if count > self._count and now - self._shrunk_at < 2 * memory_s:
            self._patience = min(2 * self._patience, _MAX_PATIENCE)
            self._shrunk_at, self._regretted_at = -math.inf, now
        elif count < self._count:
            self._shrunk_at = now
            if now - self._regretted_at > 4 * memory_s:
                self._patience, self._regretted_at = max(self._patience / 2, 1), now
