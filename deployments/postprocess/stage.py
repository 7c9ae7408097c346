"""The postprocessor's logic: runs each job's session, and hands its deltas to a callback."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from stopline.deployments.channel import Inbox
from stopline.deployments.messages import Delta, Job, Output, Progress
from stopline.deployments.messages.config import RecoveryConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.observability import metrics
from stopline.deployments.postprocess.generation import Generation
from stopline.deployments.postprocess.planner import Planner
from stopline.deployments.postprocess.session import CallEngine, Session
from stopline.deployments.postprocess.tally import Tally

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

    async def answer(
        self,
        job: Job,
        emit: Callable[[Delta], None],
        on_made: Callable[[int], None] = lambda _: None,
        progress: Mapping[int, Progress] | None = None,
    ) -> list[Delta]:
        """Streams to `emit`, or returns the whole answers. Raises `ServingError`.

        `on_made` gets the count of tokens made, while that is ahead of what was streamed.
        `progress` is what the client already has from another postprocessor, by choice.
        """
        answers: dict[int, Delta] = {}
        tally = Tally(on_made)
        try:
            await self._run(
                job, emit if job.stream else lambda delta: delta.merge_into(answers), tally, progress or {}
            )
        except ServingError as error:
            logger.warning("request %s: failed (%s)", job.id, error.failure.kind)
            self._meter.record(metrics.FINISHES, reason="error")
            raise
        except asyncio.CancelledError:
            logger.info("request %s: cancelled", job.id)
            self._meter.record(metrics.FINISHES, reason="cancelled")
            raise
        finally:
            tally.tell()
        return [answers[index] for index in sorted(answers)]

    def close(self) -> None:
        self._inbox.close()

    async def _run(
        self, job: Job, emit: Callable[[Delta], None], tally: Tally, progress: Mapping[int, Progress]
    ) -> None:
        if _is_quick_to_plan(job):
            generation = self._planner.plan(job)
        else:
            generation = await asyncio.to_thread(self._planner.plan, job)
        if progress:
            self._meter.record(metrics.RESUMES)
            await _restore(generation, progress)
        weights = next((each.start.weights for each in progress.values() if each.start), None)
        session = Session(
            job, generation, emit, tally, self._call_engine, self._inbox, self._recovery, self._meter
        )
        await session.run(weights)


async def _restore(generation: Generation, progress: Mapping[int, Progress]) -> None:
    for index, delivered in progress.items():
        generation.restore(index, delivered)
        await asyncio.sleep(0)  # other streams share this loop


def _is_quick_to_plan(job: Job) -> bool:
    stops = job.stops
    is_plain = not (stops.patterns or stops.criteria or stops.token_sequences)
    return (
        is_plain and len(job.prompts) * job.n <= 4 and sum(map(len, stops.strings)) <= _QUICK_STOP_CHARACTERS
    )
