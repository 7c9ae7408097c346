from types import SimpleNamespace

import pytest
from ray.serve.config import AutoscalingConfig

from stopline import scale_by_load
from stopline.deployments.serving.autoscaling import OPEN_REQUESTS, USABLE_CORES


@pytest.mark.parametrize(
    ("stats", "num_queued", "wanted"),
    [
        (None, 25, 2.5),
        ({OPEN_REQUESTS: {"a": 30, "b": 40}}, 10, 8),
        ({OPEN_REQUESTS: {"a": 30, "b": 40}, USABLE_CORES: {"a": 2.0000001}}, 0, 2),
        ({OPEN_REQUESTS: {"a": 0}, USABLE_CORES: {"a": 2}}, 0, 0),
    ],
)
def test_a_stage_follows_its_load_but_not_beyond_its_cores(stats, num_queued, wanted):
    config = AutoscalingConfig(target_ongoing_requests=10)
    context = SimpleNamespace(config=config, aggregated_metrics=stats, total_queued_requests=num_queued)
    assert scale_by_load(context)[0] == wanted
