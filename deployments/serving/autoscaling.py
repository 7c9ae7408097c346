"""The ingress's autoscaling policy. Serve's controller gets it by value, so it imports nothing of ours."""

from typing import Any

from ray.serve.config import AutoscalingContext

ADMITTED = "admitted_requests"  # the key in a replica's `record_autoscaling_stats`


def scale_by_admitted(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """As Serve's own, which would also count the requests that are only there to be refused."""
    load = context.total_num_requests
    if admitted := (context.aggregated_metrics or {}).get(ADMITTED):
        load = min(load, sum(admitted.values()))
    assert context.config is not None
    return load / context.config.get_target_ongoing_requests(), {}
