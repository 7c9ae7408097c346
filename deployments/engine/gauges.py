"""Turns a group's steps into metrics, at a cost that does not grow with the batch."""

import time

from stopline.deployments.messages import EngineStats, Step
from stopline.deployments.observability import metrics


class StepGauges:
    def __init__(self, meter: metrics.Meter) -> None:
        self._meter = meter
        self._stats = EngineStats(running=-1, waiting=-1, kv_blocks_used=-1)  # so that all count as changed
        self._last_tokens_at: float | None = None
        self.record(Step([], EngineStats()))

    def record(self, step: Step) -> None:
        stats, before, record = step.stats, self._stats, self._meter.record
        self._stats = stats
        if step.outputs and step.outputs[0].vector:
            record(metrics.POOLING_BATCH, len(step.outputs))
            record(metrics.POOLED_INPUTS, len(step.outputs))
        elif step.outputs:
            now = time.monotonic()
            if self._last_tokens_at is not None:
                record(metrics.BETWEEN_TOKENS, now - self._last_tokens_at)
            self._last_tokens_at = now
        if not stats.running:
            self._last_tokens_at = None
        if stats.running != before.running:
            record(metrics.RUNNING, stats.running)
        if stats.waiting != before.waiting:
            record(metrics.WAITING, stats.waiting)
        if stats.kv_blocks_used != before.kv_blocks_used:
            record(metrics.KV_USE, stats.kv_blocks_used / max(1, stats.kv_blocks_total))
        if stats.preemptions > before.preemptions:
            record(metrics.PREEMPTIONS, stats.preemptions - before.preemptions)
