import pytest

from stopline.deployments.observability import metrics
from stopline.deployments.observability.recent import RecentLatencies
from stopline.deployments.observability.registry import Totals


def test_percentiles_are_of_all_replicas_and_only_the_last_minute():
    recent, replicas = RecentLatencies(), {name: Totals(name) for name in "ab"}
    for now in range(200):
        for name, totals in replicas.items():
            seconds = 1 if now < 100 else {"a": 0.011, "b": 0.019}[name]
            totals.record(metrics.TOKEN_TIME, seconds, {"model": "m"})
            recent.post(name, totals.report(), now)
    found = recent.read(200)["m"]["token_s"]
    assert 110 <= found["count"] <= 120
    assert (found["p50"], found["p90"]) == pytest.approx((0.011, 0.019), abs=0.0025)
    assert recent.read(300) == {}
