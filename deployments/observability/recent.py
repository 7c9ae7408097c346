"""Percentiles of the last minute, from replicas' running totals."""

import math
from collections import Counter, defaultdict, deque

from stopline.deployments.observability import metrics
from stopline.deployments.observability.registry import Report

WINDOW_S = 60.0
_KEEP_EVERY_S = 5.0
_WATCHED = {"first_token_s": metrics.FIRST_TOKEN, "token_s": metrics.TOKEN_TIME}

_Buckets = dict[tuple[str, str, float], float]  # by model, measure and upper bound
Latencies = dict[str, dict[str, dict[str, float]]]  # by model, then measure: count, p50, p90 and p99


class RecentLatencies:
    def __init__(self) -> None:
        self._history: dict[str, deque[tuple[float, _Buckets]]] = {}  # by replica
        self._latest: dict[str, tuple[float, Report]] = {}

    def post(self, replica: str, report: Report, now: float) -> None:
        if replica not in self._history:
            self._forget(now)
            self._history[replica] = deque([(now, {})], maxlen=int(WINDOW_S / _KEEP_EVERY_S) + 1)
        self._latest[replica] = now, report
        if now - self._history[replica][-1][0] >= _KEEP_EVERY_S:
            self._history[replica].append((now, _read_buckets(report)))

    def read(self, now: float) -> Latencies:
        self._forget(now)
        counts: defaultdict[tuple[str, str], Counter[float]] = defaultdict(Counter)
        for replica, (_, report) in self._latest.items():
            history = self._history[replica]
            before = next((each for at, each in history if now - at <= WINDOW_S), history[-1][1])
            for key, count in _read_buckets(report).items():
                counts[key[:2]][key[2]] += int(count - before.get(key, 0))
        latencies: Latencies = {}
        for (model, measure), buckets in counts.items():
            if count := buckets[math.inf]:
                shares = {f"p{share}": _find_quantile(buckets, count * share / 100) for share in (50, 90, 99)}
                latencies.setdefault(model, {})[measure] = {"count": count, **shares}
        return latencies

    def _forget(self, now: float) -> None:
        for replica in [each for each, (at, _) in self._latest.items() if now - at > WINDOW_S]:
            del self._latest[replica], self._history[replica]


def _read_buckets(report: Report) -> _Buckets:
    return {
        (sample.labels["model"], measure, float(sample.labels["le"])): sample.value
        for measure, metric in _WATCHED.items()
        for sample in report.get(metric.name, ())
        if "le" in sample.labels
    }


def _find_quantile(buckets: Counter[float], rank: float) -> float:
    """As Prometheus does: in a straight line through its bucket."""
    lower, below = 0.0, 0
    for upper, count in sorted(buckets.items()):
        if count >= rank and upper < math.inf:
            return lower + (upper - lower) * (rank - below) / (count - below)
        lower, below = (upper, count) if upper < math.inf else (lower, below)
    return lower
