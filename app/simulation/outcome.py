"""What became of a trace's requests, and what it cost."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stopline.app.simulation.fleet import Headcount
from stopline.deployments.fleet.targets import Targets

PERCENTILES = (50, 90, 99)
WINDOW_S = 600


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
    headcounts: list[Headcount]  # at each change
    duration_s: float  # until the last answer has ended
    gpus_per_group: int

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
        return float(self.cached_tokens.sum() / max(1, self.prompt_tokens[self.is_served].sum()))

    @property
    def gpu_hours(self) -> float:
        times_s = [*(each.at_s for each in self.headcounts), self.duration_s]
        return float(np.diff(times_s) @ [each.held for each in self.headcounts]) * self.gpus_per_group / 3600

    def summarize(self) -> dict[str, Any]:
        """For `--json`."""
        ready = [each.ready for each in self.headcounts]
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
            "min_groups": min(ready),
            "max_groups": max(ready),
            "gpu_hours": self.gpu_hours,
        }


def _find_percentiles(times_s: np.ndarray) -> dict[str, float | None]:
    known = times_s[~np.isnan(times_s)]
    return {f"p{each}": float(np.percentile(known, each)) if len(known) else None for each in PERCENTILES}
