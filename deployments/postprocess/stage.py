"""The postprocessor's logic: runs each job's session, and delivers its deltas in frames or as the result."""

import asyncio
import logging
from collections.abc import Callable

from stopline.deployments import metrics
from stopline.deployments.channel import Inbox, Outbox
from stopline.deployments.config import RecoveryConfig
from stopline.deployments.errors import ServingError
from stopline.deployments.messages import Delta, Done, Failure, Job, Output, Route
from stopline.deployments.postprocess.planner import Planner
from stopline.deployments.postprocess.session import CallEngine, Session

logger = logging.getLogger("ray.serve")

_QUICK_STOP_CHARACTERS = 256  # up to here, planning takes less time than a hop to a thread


class PostprocessStage:
    def __init__(
        self,
        planner: Planner,
        call_engine: CallEngine,
        recovery: RecoveryConfig,
        meter: metrics.Meter,
        host: str,
    ) -> None:
        self._planner = planner
        self._call_engine = call_engine
        self._recovery = recovery
        self._meter = meter
        self._inbox = Inbox(Output, host, "Engine")
        self._outbox = Outbox()

    async def answer(self, job: Job, route: Route) -> Done | Failure:
        """Streams to `route`, or returns the whole answers. Either way it ends if that inbox goes."""
        answers: dict[int, Delta] = {}
        is_abandoned = False

        def abandon() -> None:
            nonlocal is_abandoned
            if not is_abandoned:
                is_abandoned = True
                running.cancel()

        with self._outbox.open(route, abandon) as sender:
            emit = sender.send if job.stream else lambda delta: delta.merge_into(answers)
            running = asyncio.create_task(self._run(job, emit))
            try:
                await running
            except ServingError as error:
                logger.warning("request %s: failed (%s)", job.id, error.failure.kind)
                self._meter.record(metrics.FINISHES, reason="error")
                return error.failure
            except asyncio.CancelledError:
                logger.info("request %s: cancelled", job.id)
                self._meter.record(metrics.FINISHES, reason="cancelled")
                if is_abandoned:
                    return Failure("unavailable", "the postprocessor lost its client")
                raise
            return Done(sender.num_rows, [answers[index] for index in sorted(answers)])

    def close(self) -> None:
        self._inbox.close()
        self._outbox.close()

    async def _run(self, job: Job, emit: Callable[[Delta], None]) -> None:
        if _is_quick_to_plan(job):
            generation = self._planner.plan(job)
        else:
            generation = await asyncio.to_thread(self._planner.plan, job)
        await Session(
            job, generation, emit, self._call_engine, self._inbox, self._recovery, self._meter
        ).run()


def _is_quick_to_plan(job: Job) -> bool:
    stops = job.stops
    is_plain = not (stops.patterns or stops.criteria or stops.token_sequences)
    return (
        is_plain and len(job.prompts) * job.n <= 4 and sum(map(len, stops.strings)) <= _QUICK_STOP_CHARACTERS
    )
