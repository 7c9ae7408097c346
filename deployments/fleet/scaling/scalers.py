"""The scalers of one application's deployments, as its coordinator holds them."""

import math

from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.scaler import Decision, DeploymentSize, Scaler
from stopline.deployments.fleet.scaling.work import WorkSample

_NUM_BUILDS = 8


class Scalers:
    """Rules belong to a build, so that those of a graph that is being replaced never bind its successor."""

    def __init__(self) -> None:
        self._rules: dict[str, dict[str, ScalingRules]] = {}  # by build, the newest last
        self._scalers: dict[str, Scaler] = {}
        self._max_useful: dict[str, float] = {}

    def set_rules(self, build: str, rules: dict[str, ScalingRules]) -> None:
        """Of the deployments that it names."""
        self._rules[build] = self._rules.pop(build, {}) | rules
        if len(self._rules) > _NUM_BUILDS:
            del self._rules[next(iter(self._rules))]

    def hear(self, deployment: str, replica: str, sample: WorkSample, max_useful: float) -> None:
        if scaler := self._scalers.get(deployment):
            scaler.hear(replica, sample)
            self._max_useful[deployment] = max_useful

    def decide(self, deployment: str, rules: ScalingRules | str, counts: DeploymentSize, now: float) -> int:
        """By the rules given, or by those of the build of that name. With none, the count stays."""
        known = self._rules.get(rules, {}).get(deployment) if isinstance(rules, str) else rules
        if known is None:
            return counts.ordered
        if deployment not in self._scalers:
            self._scalers[deployment] = Scaler(known)
        scaler = self._scalers[deployment]
        scaler.set_rules(known)
        return scaler.decide(counts, now, self._max_useful.get(deployment, math.inf))

    def may_start(self, deployment: str) -> bool:
        scaler = self._scalers.get(deployment)
        return scaler is None or scaler.rules.max_replicas > 0

    def read(self) -> dict[str, Decision]:
        return {name: scaler.last for name, scaler in self._scalers.items() if scaler.last}
