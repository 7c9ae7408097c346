"""The stages' autoscaling policy. Serve's controller gets it by value, so it imports nothing of ours."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

# The keys of a replica's `record_autoscaling_stats`.
OPEN_REQUESTS = "open_requests"
USABLE_CORES = "usable_cores"


def scale_by_load(context: "AutoscalingContext") -> tuple[float, dict[str, Any]]:
    """Serve's own rule, on what the replicas report: its calls carry only those that wait for a replica."""
    assert context.config is not None
    stats = context.aggregated_metrics or {}
    load = sum(stats.get(OPEN_REQUESTS, {}).values()) + context.total_queued_requests
    wanted = load / context.config.get_target_ongoing_requests()
    if cores := stats.get(USABLE_CORES):
        wanted = min(wanted, round(max(cores.values())))
    return wanted, {}
