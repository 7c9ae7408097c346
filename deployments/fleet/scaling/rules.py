"""What the operator asks of the scaler. All of it can change while the groups run."""

from typing import Any, NamedTuple


class ScalingRules(NamedTuple):
    min_replicas: int
    max_replicas: int
    target_requests: float | None  # if given, it decides, and the targets of time do not
    upscale_delay_s: float
    downscale_delay_s: float

    @classmethod
    def of(cls, settings: Any) -> "ScalingRules":
        """From the settings of the same names."""
        rules = cls(*(getattr(settings, name) for name in cls._fields))
        return rules._replace(max_replicas=rules.max_replicas or max(1, rules.min_replicas))
