"""Turns a group's steps into metrics, at a cost that does not grow with the batch."""

import time

from stopline.deployments.messages import Admission, EngineStats, SequenceRequest, Step
from stopline.deployments.observability import metrics

_HIT_MEMORY = 0.995  # of earlier prompts, at each new one: about the last 200 count


class StepGauges:
    def __init__(self, meter: metrics.Meter) -> None:
        self._meter = meter
        self.stats = EngineStats(running=-1, waiting=-1, kv_blocks_used=-1)  # so that all count as changed
        self._last_tokens_at: float | None = None
        self.adapter_names: dict[str, str] = {}  # by digest
        self._prompt_tokens = self._hit_tokens = 0.0
        self.record(Step([], EngineStats()))

    @property
    def hit_rate(self) -> float | None:
        return self._hit_tokens / self._prompt_tokens if self._prompt_tokens else None

    def record_start(self, request: SequenceRequest, admission: Admission, waited_s: float) -> None:
        """At a sequence's first output. One that goes on from earlier tokens has been counted."""
        if request.adapter:
            self.adapter_names[request.adapter.digest] = request.adapter.name
        if not (request.output_ids or request.pooling):
            num_prompt, num_hit = len(request.prompt_ids), admission.cached_tokens - admission.fetched_tokens
            self._prompt_tokens = self._prompt_tokens * _HIT_MEMORY + num_prompt
            self._hit_tokens = self._hit_tokens * _HIT_MEMORY + num_hit
            self._meter.record(metrics.GROUP_PROMPT_TOKENS, num_prompt)
            self._meter.record(metrics.GROUP_CACHED_TOKENS, num_hit)
            self._meter.record(metrics.GROUP_FIRST_TOKEN, waited_s)

    def record(self, step: Step) -> None:
        stats, before, record = step.stats, self.stats, self._meter.record
        self.stats = stats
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
