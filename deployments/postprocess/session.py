"""Sees one job through to its end, over as many engine calls as that takes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection

from stopline.deployments.channel import Call
from stopline.deployments.fleet.routing import QUEUE_TOO_LONG, Demand
from stopline.deployments.messages import (
    Cancel,
    Delta,
    EngineCall,
    Finish,
    Job,
    Output,
    Round,
    SequenceRequest,
)
from stopline.deployments.messages.config import RecoveryConfig
from stopline.deployments.messages.control import ABORTED
from stopline.deployments.messages.errors import NoReplicaError, ServingError
from stopline.deployments.messages.packing import Packer
from stopline.deployments.observability import metrics, trail
from stopline.deployments.postprocess.answers.output_processor import OutputProcessor
from stopline.deployments.postprocess.groups.engines import Engines

logger = logging.getLogger("ray.serve")

# A call may reach a broken or outdated replica for a moment. Being turned away harms no engine, so it
# is no resume; these are the pauses before each further try, the last repeated.
_TURNED_AWAY_PAUSES_S = (0.05, 0.1, 0.2, 0.5, 0.5, 1, 1, 1, 2)
RESUME_WAIT_S = 30  # for a group with the weights that an answer began on
_REPORT_EVERY_S = 0.1


class Session:
    def __init__(
        self,
        job: Job,
        processor: OutputProcessor,
        emit: Callable[[Delta], None],
        on_made: Callable[[int], None],
        engines: Engines,
        recovery: RecoveryConfig,
        meter: metrics.Meter,
    ) -> None:
        self._job = job
        self._processor = processor
        self._emit = emit
        self._on_made = on_made
        self._engines = engines
        self._recovery = recovery
        self._meter = meter
        self._weights: str | None = None
        self._num_made = self._num_streamed = 0
        self._reported_at = -math.inf
        self._avoided: Collection[str] = ()
        # Of the call under way.
        self._call: Call
        self._packer: Packer
        self._awaited: set[int]
        self._began_at: float | None = None  # not for an answer that another postprocessor began

    async def run(self, weights: str | None = None) -> None:
        """Emits every choice to its finish, or raises `ServingError`. Give the weights of a begun answer."""
        self._weights = weights
        try:
            if (deadline_at := self._processor.deadline_at) is None:
                await self._complete()
            else:
                await self._complete_by(deadline_at)
        finally:
            self._report_made()

    async def _complete_by(self, deadline_at: float) -> None:
        completing = asyncio.create_task(self._complete())
        try:
            await asyncio.wait([completing], timeout=deadline_at - time.time())
        finally:
            is_late = completing.cancel()
        if is_late:
            self._pass_on(self._processor.expire())
        else:
            completing.result()

    async def _complete(self) -> None:
        num_resumes, waited_s = 0, 0.0
        pauses = iter(_TURNED_AWAY_PAUSES_S)
        failure: ServingError | None = None
        while sequences := self._processor.pending():
            if failure is not None and failure.failure.kind == "unavailable":
                num_resumes += 1
                if num_resumes > self._recovery.max_resumes:
                    raise ServingError("unavailable", f"gave up after {num_resumes} attempt(s): {failure}")
                logger.warning("request %s: resuming, since %s", self._job.id, failure)
                self._meter.record(metrics.RESUMES)
                pauses, waited_s = iter(_TURNED_AWAY_PAUSES_S), 0.0
            elif failure is not None:
                pause_s = next(pauses, _TURNED_AWAY_PAUSES_S[-1])
                # Until it has begun, a request can wait for a rollout to bring a group with its model.
                patience_s = RESUME_WAIT_S if self._weights else self._recovery.engine_wait_s
                if (waited_s := waited_s + pause_s) > patience_s:
                    raise ServingError("unavailable", str(failure))
                await asyncio.sleep(pause_s)
            failure = await self._attempt(sequences)

    async def _attempt(self, sequences: dict[int, SequenceRequest]) -> ServingError | None:
        """Returns a failure that another engine might not have, and raises any other."""
        self._packer, self._awaited = Packer(), set(sequences)
        job, first = self._job, next(iter(sequences.values()))
        call = EngineCall(
            request_id=job.id,
            model_identity=job.model_identity,
            weights=self._weights,
            packed=self._packer.pack(sequences),
            queue_key=first.queue_key,
            has_rounds=self._processor.has_rounds,
            trace=job.trace,
        )
        demand = self._describe(sequences)
        try:
            await self._engines.generate(
                call,
                demand,
                self._on_open,
                self._on_output,
                lambda: self._describe(self._processor.pending()),
            )
        except NoReplicaError:
            raise
        except ServingError as error:
            if error.failure.code == ABORTED:
                self._pass_on(self._processor.expire(is_aborted=True))
            if error.failure.kind in ("unavailable", "overloaded") and error.failure.code != QUEUE_TOO_LONG:
                return error
            raise
        finally:
            self._avoided = demand.avoid
        if self._awaited:
            self._meter.record(metrics.HAND_OVERS)
        return None

    def _describe(self, sequences: dict[int, SequenceRequest]) -> Demand:
        return Demand(sequences.values(), self._job.model_identity, self._weights, self._avoided)

    def _on_open(self, call: Call) -> None:
        self._call = call

    def _on_output(self, output: Output) -> None:
        processor, sequence = self._processor, output.sequence
        if not processor.wants(sequence):
            return
        if output.failure and output.failure.kind != "invalid":  # a search can do without one of its beams
            raise ServingError.from_failure(output.failure)
        if output.admission and output.admission.fetched_tokens:
            self._meter.record(metrics.FETCHED_TOKENS, output.admission.fetched_tokens)
        if output.admission and self._weights is None:
            self._weights = output.admission.weights
            self._began_at = time.monotonic()
            if not self._job.is_flex:  # nobody waits for it
                self._meter.record(metrics.QUEUE_TIME, output.admission.queued_s)
            if output.vector is None and not self._job.is_flex:
                self._meter.record(metrics.FIRST_TOKEN, time.time() - self._job.arrived_at)
        deltas = processor.feed(output)
        is_open = processor.wants(sequence)
        if is_open or processor.has_rounds:  # a choice's last output may run past its stop
            self._num_made += len(output.token_ids)
        if not is_open:
            if not (output.finished or output.failure):
                finish = deltas[-1].finish if deltas else None
                self._call.tell(Cancel(sequence, finish.completion_tokens if finish else 0))
            self._awaited.remove(sequence)
            if processor.has_rounds and not self._awaited:
                self._begin_round()
        self._pass_on(deltas)
        if self._num_made > self._num_streamed and time.monotonic() >= self._reported_at + _REPORT_EVERY_S:
            self._report_made()

    def _report_made(self) -> None:
        """So that a caller who leaves is charged for tokens that no streamed delta has shown."""
        if self._num_made > self._num_streamed:
            self._reported_at = time.monotonic()
            self._on_made(self._num_made)

    def _begin_round(self) -> None:
        sequences = self._processor.pending()
        self._awaited.update(sequences)
        self._call.tell(Round(self._packer.pack(sequences)))

    def _pass_on(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._num_streamed += len(delta.token_ids) * self._job.stream
            if delta.finish and not delta.is_padding:
                self._account(delta.index, delta.finish)
            self._emit(delta)

    def _account(self, index: int, finish: Finish) -> None:
        ended = f"choice {index} ended ({finish.reason}) after {finish.completion_tokens} tokens"
        trail.note(self._job.id, ended)
        self._meter.record(metrics.FINISHES, reason=finish.reason)
        self._meter.record(metrics.PROMPT_TOKENS, finish.prompt_tokens)
        self._meter.record(metrics.PROMPT_SIZE, finish.prompt_tokens)
        self._meter.record(metrics.ANSWER_SIZE, finish.completion_tokens)
        if self._began_at is not None and finish.completion_tokens > 1:
            taken_s = time.monotonic() - self._began_at
            self._meter.record(metrics.TOKEN_TIME, taken_s / (finish.completion_tokens - 1))
        self._meter.record(metrics.CACHED_TOKENS, finish.cached_tokens)
        self._meter.record(metrics.COMPLETION_TOKENS, finish.completion_tokens)
