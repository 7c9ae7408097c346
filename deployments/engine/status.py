"""A replica's part of its `GroupStatus`."""

from typing import Any

from stopline.deployments.engine.replica import Replica
from stopline.deployments.fleet.timing.step_model import StepModel


def describe_group(replica: Replica, *, is_leaving: bool) -> dict[str, Any]:
    report, gauges = replica.reporter.status(), replica.gauges
    info, stats = report.info, gauges.stats
    num_taken = report.load.waiting + report.load.running + report.load.flex
    return {
        "state": "failed" if replica.broken_by else "draining" if is_leaving else replica.gate.state,
        "failure": replica.gate.refusal if replica.gate.state == "failed" else None,
        "weights": replica.weights,
        "weight_version": replica.weight_version,
        "running": stats.running,
        "waiting": max(0, num_taken - stats.running) + replica.queue.num_waiting,
        "kv_use": stats.kv_blocks_used / max(1, stats.kv_blocks_total),
        "kv_tokens": info.kv_tokens,
        "hit_rate": gauges.hit_rate,
        "adapters": sorted(gauges.adapter_names.get(digest, digest) for digest in info.adapters),
        "step_model": StepModel.from_prices(report.prices).model_dump() if report.prices else None,
        "max_batch_size": info.max_batch_size,
        "max_batch_tokens": info.max_batch_tokens,
    }
