"""Decides how many replicas a deployment has."""

from typing import NamedTuple

from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.work import WorkSample


class Census(NamedTuple):
    ready: int
    ordered: int  # those that are starting count too
    queued: float = 0  # requests that wait for a first replica


class Scaler:
    def __init__(self, rules: ScalingRules) -> None:
        self.rules = rules

    def hear(self, sample: WorkSample) -> None:
        pass

    def decide(self, census: Census, now: float) -> int:
        return census.ordered
