"""The logic of an engine replica that pools: many calls share one group, and each returns its vectors."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from stopline.deployments.engine.replica import Group
from stopline.deployments.messages import Failure, SequenceRequest, Step
from stopline.deployments.messages.pooling import PoolingJob, Vectors
from stopline.deployments.observability import metrics

logger = logging.getLogger("ray.serve")


@dataclass(eq=False)
class _Call:
    size: int
    ended: asyncio.Future[Failure | None]
    rows: dict[int, bytes] = field(default_factory=dict)

    def end(self, failure: Failure | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)


class PoolingReplica:
    """Give the group `on_step` and `on_broken`, and set it as `group` before the first call."""

    group: Group

    def __init__(self, model_identity: str, meter: metrics.Meter, on_broken: Callable[[], None]) -> None:
        self.broken_by: str | None = None
        self._model_identity = model_identity
        self._meter = meter
        self._notify_broken = on_broken
        self._ids = itertools.count()
        self._calls: dict[int, _Call] = {}  # by each of its inputs
        meter.record(metrics.WAITING, 0)

    async def pool(self, job: PoolingJob) -> Vectors | Failure:
        if self.broken_by:
            return Failure("overloaded", "the engine group is being replaced")
        if job.model_identity != self._model_identity:
            return Failure("overloaded", "no engine group has the model that this request began on")
        logger.info("request %s: engine takes %d input(s)", job.id, len(job.inputs))
        started, ids = time.monotonic(), [next(self._ids) for _ in job.inputs]
        call = _Call(len(ids), asyncio.get_running_loop().create_future())
        self._calls |= dict.fromkeys(ids, call)
        try:
            self.group.submit(
                {
                    i: SequenceRequest(
                        prompt_ids=tokens, max_tokens=0, pooling=pooling, queue_key=job.queue_key
                    )
                    for i, (tokens, pooling) in zip(ids, job.inputs, strict=True)
                }
            )
            failure = await call.ended
        except asyncio.CancelledError:
            self._meter.record(metrics.FINISHES, reason="cancelled")
            raise
        finally:
            self.group.abort(ids)
            for i in ids:
                del self._calls[i]
        if failure:
            self._meter.record(metrics.FINISHES, reason="error")
            return failure
        self._meter.record(metrics.POOLED_INPUTS, len(ids))
        self._meter.record(metrics.PROMPT_TOKENS, job.num_tokens)
        self._meter.record(metrics.POOLING_TIME, time.monotonic() - started)
        return Vectors([call.rows[i] for i in ids], job.num_tokens)

    def reset_prefix_cache(self) -> None:
        """It has none."""

    def on_step(self, step: Step) -> None:
        for output in step.outputs:
            if (call := self._calls.get(output.sequence)) is None:
                continue
            if output.vector is None:
                call.end(output.failure)
                continue
            if not call.rows and output.admission:
                self._meter.record(metrics.QUEUE_TIME, output.admission.queued_s)
            call.rows[output.sequence] = output.vector
            if len(call.rows) == call.size:
                call.end()
        if step.outputs and step.outputs[0].vector:
            self._meter.record(metrics.POOLING_BATCH, len(step.outputs))
        self._meter.record(metrics.WAITING, step.stats.waiting)

    def on_broken(self, reason: str) -> None:
        logger.error("The engine group failed: %s", reason)
        self.broken_by = reason
        for call in set(self._calls.values()):
            call.end(Failure("unavailable", f"the engine group failed: {reason}"))
        self._notify_broken()
