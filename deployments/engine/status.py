"""A replica's part of its `GroupStatus`."""

from typing import Any

from stopline.deployments.engine.replica import Replica


def describe_group(replica: Replica, *, is_leaving: bool) -> dict[str, Any]:
    gauges, stats = replica.gauges, replica.gauges.stats
    return {
        "state": "failed" if replica.broken_by else "draining" if is_leaving else replica.gate.state,
        "failure": replica.gate.refusal if replica.gate.state == "failed" else None,
        "weights": replica.weights,
        "weight_version": replica.weight_version,
        "running": stats.running,
        "waiting": stats.waiting,
        "kv_use": stats.kv_blocks_used / max(1, stats.kv_blocks_total),
        "hit_rate": gauges.hit_rate,
    }
