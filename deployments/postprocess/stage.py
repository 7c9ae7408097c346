"""The postprocessor's logic: runs each job's session, and hands its deltas to a callback."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from stopline.deployments.channel import Handler, IncomingCall
from stopline.deployments.messages import Delta, Job, Progress
from stopline.deployments.messages.config import RecoveryConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import ANSWER, Method
from stopline.deployments.observability import metrics, trail
from stopline.deployments.postprocess.answers.output_processor import OutputProcessor
from stopline.deployments.postprocess.groups.engines import Engines
from stopline.deployments.postprocess.session import Session

logger = logging.getLogger("ray.serve")

_QUICK_STOP_CHARACTERS = 256  # up to here, planning takes less time than a hop to a thread


class PostprocessStage:
    def __init__(
        self,
        plan: Callable[[Job], OutputProcessor],
        engines: Engines,
        recovery: RecoveryConfig,
        meter: metrics.Meter,
    ) -> None:
        self._plan = plan
        self._engines = engines
        self._recovery = recovery
        self._meter = meter

    async def answer(
        self,
        job: Job,
        emit: Callable[[Delta], None],
        on_made: Callable[[int], None],
        progress: Mapping[int, Progress] | None = None,
    ) -> None:
        """Emits a stream's deltas, or at the end each whole answer in order. Raises `ServingError`.

        `on_made` gets the count of tokens made, while that is ahead of what was streamed.
        `progress` is what the client already has from another postprocessor, by choice.
        """
        answers: dict[int, Delta] = {}
        take = emit if job.stream else lambda delta: delta.merge_into(answers)
        try:
            processor = self._plan(job) if _is_quick(job) else await asyncio.to_thread(self._plan, job)
            weights = await self._restore(processor, progress) if progress else None
            await Session(job, processor, take, on_made, self._engines, self._recovery, self._meter).run(
                weights
            )
        except ServingError as error:
            if error.failure.kind == "overloaded":  # a flood of refusals must not flood the console too
                trail.note(job.id, "failed (overloaded)")
            else:
                logger.warning("request %s: failed (%s)", job.id, error.failure.kind)
            self._meter.record(metrics.FINISHES, reason="error")
            raise
        except asyncio.CancelledError:
            trail.note(job.id, "cancelled")
            self._meter.record(metrics.FINISHES, reason="cancelled")
            raise
        for index in sorted(answers):
            emit(answers[index])

    def handlers(self) -> dict[Method, Handler]:
        """For callers in other processes."""

        async def answer(asked: tuple[Job, dict[int, Progress]], call: IncomingCall) -> None:
            job, progress = asked
            await self.answer(job, call.send, call.send, progress)

        return {ANSWER: answer}

    async def _restore(self, processor: OutputProcessor, progress: Mapping[int, Progress]) -> str | None:
        """Returns the weights that the answers began on."""
        self._meter.record(metrics.RESUMES)
        for index, delivered in progress.items():
            processor.restore(index, delivered)
            await asyncio.sleep(0)  # other streams share this loop
        return next((each.admission.weights for each in progress.values() if each.admission), None)


def _is_quick(job: Job) -> bool:
    stops = job.stops
    is_plain = not (stops.patterns or stops.criteria or stops.token_sequences)
    return (
        is_plain and len(job.prompts) * job.n <= 4 and sum(map(len, stops.strings)) <= _QUICK_STOP_CHARACTERS
    )
