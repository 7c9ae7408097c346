"""One model's counts, as Triton's statistics extension reports them."""

import threading
import time
from typing import Any, Literal

# Triton's breakdown of a call's time. Tools read every one, so they are there, at zero.
_UNMEASURED = ("queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")


class Statistics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._durations = {name: {"count": 0, "ns": 0} for name in ("success", "fail", *_UNMEASURED)}
        self._num_rows = 0
        self._last_arrived_at = 0.0

    def record(self, outcome: Literal["success", "fail"], arrived_at: float, num_rows: int = 0) -> None:
        with self._lock:
            self._durations[outcome]["count"] += 1
            self._durations[outcome]["ns"] += max(0, round((time.time() - arrived_at) * 1e9))
            self._num_rows += num_rows
            self._last_arrived_at = max(self._last_arrived_at, arrived_at)

    def describe(self) -> dict[str, Any]:
        with self._lock:
            return {
                "last_inference": int(self._last_arrived_at * 1000),
                "inference_count": self._num_rows,
                "execution_count": self._durations["success"]["count"],
                "inference_stats": {name: dict(duration) for name, duration in self._durations.items()},
                "batch_stats": [],
                "memory_usage": [],
            }
