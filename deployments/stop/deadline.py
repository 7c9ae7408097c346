"""A time limit that keeps the text so far."""

from pydantic import PositiveFloat

from stopline.deployments.stop.base import FlatCriterion


class Deadline(FlatCriterion):
    def __init__(self, seconds: PositiveFloat) -> None:
        self.timeout_s = seconds
