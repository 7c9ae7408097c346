"""What became of a trace's requests, and what it cost."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stopline.app.simulation.fleet import GroupCount
from stopline.deployments.fleet.timing.targets import Targets

PERCENTILES = (50, 90, 99)
WINDOW_S = 600


class PoolHistory(NamedTuple):
    """Of one pool."""

    counts: list[GroupCount]  # at each change
    gpus_per_group: int

    @property
    def extent(self) -> tuple[int, int]:
        """The fewest and the most groups that were ready."""
        ready = [each.ready for each in self.counts]
        return min(ready), max(ready)

    def count_gpu_hours(self, until_s: float) -> float:
        spans_s = np.diff([*(each.at_s for each in self.counts), until_s])
        return float(spans_s @ [each.held for each in self.counts]) * self.gpus_per_group / 3600


@dataclass(frozen=True)
class Outcome:
    """Its arrays have an element for each request. Times are NaN for one that was refused."""

    arrived_at: np.ndarray
    prompt_tokens: np.ndarray
    output_tokens: np.ndarray
    cached_tokens: np.ndarray
    first_token_s: np.ndarray
    total_s: np.ndarray
    targets: Targets
    decoders: PoolHistory
    readers: PoolHistory  # the prefill groups
    duration_s: float  # until the last answer has ended

    @cached_property
    def is_served(self) -> np.ndarray:
        return ~np.isnan(self.total_s)

    @cached_property
    def token_s(self) -> np.ndarray:
        """The mean over an answer's later tokens, or NaN if it has none."""
        later = np.where(self.output_tokens > 1, self.output_tokens - 1, np.nan)
        return (self.total_s - self.first_token_s) / later

    @cached_property
    def is_within(self) -> np.ndarray:
        return (self.first_token_s <= self.targets.first_token_s) & ~(self.token_s > self.targets.token_s)

    @property
    def within_targets(self) -> float:
        return float(self.is_within.mean())

    @property
    def worst_window(self) -> float:
        """The lowest share within targets, among the requests of each ten minutes."""
        windows = (self.arrived_at // WINDOW_S).astype(int)
        counts = np.bincount(windows)
        return float((np.bincount(windows, self.is_within)[counts > 0] / counts[counts > 0]).min())

    @property
    def cached(self) -> float:
        """The share of the served prompts' tokens that were found in a cache."""
        served = self.is_served
        return float(self.cached_tokens[served].sum() / max(1, self.prompt_tokens[served].sum()))

    @property
    def gpu_hours(self) -> float:
        return sum(pool.count_gpu_hours(self.duration_s) for pool in (self.decoders, self.readers))

    def summarize(self) -> dict[str, Any]:
        """For `--json`."""
        return {
            "simulated": True,
            "requests": len(self.arrived_at),
            "refused": int((~self.is_served).sum()),
            "duration_s": self.duration_s,
            "first_token_target_s": self.targets.first_token_s,
            "token_target_s": self.targets.token_s,
            "within_targets": self.within_targets,
            "within_targets_worst_10_minutes": self.worst_window,
            "cached": self.cached,
            "first_token_s": _find_percentiles(self.first_token_s),
            "token_s": _find_percentiles(self.token_s),
            "total_s": _find_percentiles(self.total_s),
            "groups": dict(zip(("min", "max"), self.decoders.extent, strict=True)),
            "prefill_groups": dict(zip(("min", "max"), self.readers.extent, strict=True)),
            "gpu_hours": self.gpu_hours,
        }


def _find_percentiles(times_s: np.ndarray) -> dict[str, float | None]:
    known = times_s[~np.isnan(times_s)]
    return {f"p{each}": float(np.percentile(known, each)) if len(known) else None for each in PERCENTILES}
