"""An engine replica's logic: many calls share one group, and each step's outputs go to their callers."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from stopline.deployments.channel import Handler, IncomingCall
from stopline.deployments.engine.backend import GROUP_SPENT
from stopline.deployments.engine.gate import CallGate
from stopline.deployments.engine.gauges import StepGauges
from stopline.deployments.engine.publisher import Publisher
from stopline.deployments.engine.transfer.desk import LoanDesk
from stopline.deployments.fleet.prefixes import salt_seed
from stopline.deployments.fleet.queues.tiers import TieredSemaphore
from stopline.deployments.fleet.reporter import OUTBID
from stopline.deployments.messages import (
    Cancel,
    EngineCall,
    Failure,
    Feedback,
    SequenceRequest,
    Step,
)
from stopline.deployments.messages.config import EngineConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import (
    FOLLOW_REPORTS,
    GENERATE,
    GET_MAX_SEQ_LEN,
    RESET_PREFIX_CACHE,
    Method,
)
from stopline.deployments.messages.packing import Unpacker
from stopline.deployments.messages.reports import GroupInfo, Ticket
from stopline.deployments.observability import metrics, trail

logger = logging.getLogger("ray.serve")

_SETTLE_S = 1.0  # by then the step that was under way at an abort has reported
_BEING_REPLACED = "the engine group is being replaced"


class Group(Protocol):
    max_seq_len: int | None

    def submit(self, sequences: dict[int, SequenceRequest]) -> None: ...

    def abort(self, sequence_ids: Iterable[int]) -> None: ...


@dataclass(eq=False)
class _OpenCall:
    caller: IncomingCall
    ended: asyncio.Future[Failure | None]
    rounds: Unpacker | None
    arrived_at: float
    open: dict[int, int] = field(default_factory=dict)  # the caller's key of a sequence -> the group's id

    def end(self, failure: Failure | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)

    def close_sequence(self, key: int) -> None:
        del self.open[key]
        if not self.open and self.rounds is None:
            self.end()


@dataclass(slots=True)
class _Sequence:
    call: _OpenCall
    key: int
    request: SequenceRequest
    token_ids: list[int]  # all of the answer so far

    def rest(self) -> SequenceRequest:
        if len(self.token_ids) == len(self.request.output_ids):
            return self.request
        sampling = replace(self.request.sampling, prompt_logprobs=None)
        return replace(self.request, output_ids=self.token_ids.copy(), sampling=sampling, loan=None)


class Replica:
    """Give the group `on_step` and `on_broken`, and set it as `group` before the first call."""

    group: Group

    def __init__(
        self,
        model_identity: str,
        weights: str,
        meter: metrics.Meter,
        on_broken: Callable[[], None],
        engine: EngineConfig,
    ) -> None:
        info = GroupInfo(
            max_batch_size=(max_batch_size := engine.max_batch_size * engine.num_batches),
            max_batch_tokens=engine.batch_tokens * engine.num_batches,
            prefix_caching=engine.prefix_caching,
            model_identity=model_identity,
            weights=weights,
        )
        self._publisher = Publisher(info)
        self.reporter = self._publisher.reporter
        self.loans = LoanDesk(self.reporter, self.generate)
        # One batch runs and one waits in the group. The rest wait here, free to go to another group.
        self.queue = TieredSemaphore(2 * max_batch_size, 2 * max_batch_size)
        self.gate = CallGate()
        self.broken_by: str | None = None
        self.weight_version: str | None = None  # if they can be updated
        self.is_set_aside = False
        self.on_idle: Callable[[], None] = lambda: None
        self._model_identity = model_identity
        self._meter = meter
        self.gauges = StepGauges(meter)
        self._notify_broken = on_broken
        self._ids = itertools.count()
        self._sequences: dict[int, _Sequence] = {}
        self._calls: set[_OpenCall] = set()
        self._drained_for: str | None = None

    @property
    def weights(self) -> str:
        """Their fingerprint. It changes only while no call runs."""
        return self.reporter.info.weights

    @weights.setter
    def weights(self, weights: str) -> None:
        self.reporter.describe(weights=weights)
        self._publisher.publish()

    @property
    def num_calls(self) -> int:
        """Those that are past the gate."""
        return len(self._calls)

    def handlers(self) -> dict[Method, Handler]:
        async def get_max_seq_len(*_: object) -> int | None:
            await self.gate.wait()  # until then there may be no ranks
            return self.group.max_seq_len

        async def reset_prefix_cache(salt: bytes, _: IncomingCall) -> None:
            self.reset_prefix_cache(salt)

        return {
            GENERATE: self.generate,
            FOLLOW_REPORTS: self._publisher.follow,
            GET_MAX_SEQ_LEN: get_max_seq_len,
            RESET_PREFIX_CACHE: reset_prefix_cache,
            **self.loans.handlers(),
        }

    async def generate(self, request: EngineCall, caller: IncomingCall) -> None:
        """Sends `caller` the outputs. Raises `ServingError`."""
        self._check_weights(request)
        arrived_at, unpacker = time.monotonic(), Unpacker()
        sequences = dict(unpacker.unpack(request.packed))
        ended = asyncio.get_running_loop().create_future()
        call = _OpenCall(caller, ended, unpacker if request.has_rounds else None, arrived_at)
        try:
            if not self._announce(call, sequences, request.ticket):
                self._publisher.publish()
                raise ServingError("overloaded", "other calls came first", code=OUTBID)
            await self._take_turn(request, call, sequences)
        finally:
            for sequence_id in call.open.values():
                self.reporter.remove(sequence_id)
        if next(iter(sequences.values())).pooling:
            self._meter.record(metrics.POOLING_TIME, time.monotonic() - arrived_at)

    async def _take_turn(
        self, request: EngineCall, call: _OpenCall, sequences: dict[int, SequenceRequest]
    ) -> None:
        async with self.queue.enter(request.queue_key):
            if not self.gate.is_open:
                await self.gate.wait()
            self._check_weights(request)
            if self.broken_by or self._drained_for:
                raise ServingError("overloaded", _BEING_REPLACED)
            trail.note(request.request_id, f"engine takes {len(sequences)} sequence(s)")
            await self._run(call, self.loans.attach(request.loan, sequences) if request.loan else sequences)

    def reset_prefix_cache(self, salt: bytes | None = None) -> None:
        """Later sequences find nothing that is cached now, on any backend. Running ones go on unharmed."""
        self.reporter.describe(cache_salt=salt or secrets.token_bytes(16))
        self.loans.forget_prompts()
        self._publisher.publish()

    def end_calls(self, failure: Failure) -> None:
        self.is_set_aside = False
        for call in self._calls:
            call.end(failure)

    def set_aside(self) -> None:
        """Takes every sequence out of the group, to be continued exactly by `take_up`."""
        self.is_set_aside = True
        for call in self._calls:
            self.group.abort(call.open.values())
            for key, old_id in call.open.items():  # under new ids, so that outputs on their way are dropped
                call.open[key] = sequence_id = next(self._ids)
                self._sequences[sequence_id] = self._sequences.pop(old_id)
                self.reporter.remove(old_id)

    def take_up(self) -> None:
        self.is_set_aside = False
        for call in self._calls:
            if call.open:
                rests = {key: self._sequences.pop(each).rest() for key, each in call.open.items()}
                for sequence_id in call.open.values():
                    self.reporter.remove(sequence_id)
                self._announce(call, rests)
                self._submit(call, rests)

    def _check_weights(self, request: EngineCall) -> None:
        if request.model_identity != self._model_identity or request.weights not in (None, self.weights):
            raise ServingError("overloaded", "no engine group has the weights that this request began on")

    async def _run(self, call: _OpenCall, sequences: dict[int, SequenceRequest]) -> None:
        self._calls.add(call)
        try:
            self._submit(call, sequences)
            call.caller.listen(partial(self._obey, call))
            if failure := await call.ended:
                raise ServingError.from_failure(failure)
        finally:
            self._calls.remove(call)
            self.group.abort(call.open.values())
            for sequence_id in call.open.values():
                del self._sequences[sequence_id]
            if self._drained_for and not (self._calls or self.broken_by):
                self.broken_by = self._drained_for
                self._notify_broken()
            if not self._calls:
                self.on_idle()

    def on_step(self, step: Step) -> None:
        self.reporter.on_step(step)
        if step.lending:
            self.loans.on_lending(step.lending)
        for output in step.outputs:
            sequence_id = output.sequence
            sequence = self._sequences.get(sequence_id)
            if sequence is None:
                continue
            sequence.token_ids += output.token_ids
            if sequence.key not in sequence.call.open:  # cancelled, and kept only to count its tokens
                continue
            output.sequence = sequence.key
            if output.admission:
                if not output.loan:  # the next output has the same admission
                    waited_s = time.monotonic() - sequence.call.arrived_at
                    self.gauges.record_start(sequence.request, output.admission, waited_s)
                    self.loans.on_admission(sequence.key, sequence.request, output.admission)
                output.admission = replace(
                    output.admission,
                    weights=self.weights,
                    weight_version=self.weight_version,
                    max_seq_len=self.group.max_seq_len,
                )
            if output.failure and output.failure.code == GROUP_SPENT:
                self._drain(output.failure.message)
            sequence.call.caller.send(output)
            if output.finished or output.failure:
                del self._sequences[sequence_id]
                sequence.call.close_sequence(sequence.key)
        self.gauges.record(step)

    def on_broken(self, reason: str) -> None:
        logger.error("The engine group failed: %s", reason)
        self.broken_by = reason
        self.reporter.describe(is_open=False)
        self.queue.turn_away(_BEING_REPLACED)
        self.gate.set("failed", _BEING_REPLACED)
        self.end_calls(Failure("unavailable", f"the engine group failed: {reason}"))
        self._notify_broken()

    def _drain(self, reason: str) -> None:
        """Running calls go on to their ends. The others wait for another group, as after a failure."""
        if not self._drained_for:
            logger.warning("The engine group will be replaced once its answers have ended: %s", reason)
            self._drained_for = reason
            self.reporter.describe(is_open=False)
            self.queue.turn_away(_BEING_REPLACED)

    def _announce(
        self, call: _OpenCall, sequences: dict[int, SequenceRequest], ticket: Ticket | None = None
    ) -> bool:
        """Gives them ids. They are load from now on, even while they wait here."""
        call.open.update(zip(sequences, self._ids, strict=False))
        return self.reporter.accept(ticket, {call.open[key]: each for key, each in sequences.items()})

    def _submit(self, call: _OpenCall, sequences: dict[int, SequenceRequest]) -> None:
        for key, sequence in sequences.items():
            self._sequences[call.open[key]] = _Sequence(call, key, sequence, sequence.output_ids.copy())
        if not self.is_set_aside:
            self.group.submit({call.open[key]: self._adapt(sequence) for key, sequence in sequences.items()})

    def _adapt(self, sequence: SequenceRequest) -> SequenceRequest:
        """To this group, whose cache may have been reset, and may be shorter than the context."""
        max_tokens = sequence.max_tokens
        if self.group.max_seq_len is not None:
            max_tokens = min(max_tokens, max(1, self.group.max_seq_len - len(sequence.prompt_ids)))
        cache_seed = salt_seed(sequence.cache_seed, self.reporter.info.cache_salt)
        return replace(sequence, max_tokens=max_tokens, cache_seed=cache_seed)

    def _obey(self, call: _OpenCall, feedback: Feedback) -> None:
        if isinstance(feedback, Cancel):
            self._cancel(call, feedback)
        elif call.rounds is not None and (sequences := dict(call.rounds.unpack(feedback.packed))):
            self._announce(call, sequences)
            self._submit(call, sequences)
        else:
            call.end()

    def _cancel(self, call: _OpenCall, cancel: Cancel) -> None:
        if (sequence_id := call.open.get(cancel.sequence)) is not None:
            self.group.abort([sequence_id])
            self.reporter.remove(sequence_id, has_ended=True)
            call.close_sequence(cancel.sequence)
            asyncio.get_running_loop().call_later(
                _SETTLE_S, self._count_waste, sequence_id, cancel.num_tokens
            )

    def _count_waste(self, sequence_id: int, num_counted: int) -> None:
        self._meter.record(metrics.PAST_STOP, len(self._sequences.pop(sequence_id).token_ids) - num_counted)
