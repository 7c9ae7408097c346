"""The `Backend` that pools. A step reports one batch, and each input ends with its one output."""

import asyncio
import math
import time
from collections import deque
from functools import partial

import numpy as np

from stopline.deployments.engine.pooling.batching import Batcher
from stopline.deployments.engine.pooling.config import PoolingSpec
from stopline.deployments.engine.pooling.executor import PassExecutor
from stopline.deployments.engine.pooling.model import Input, PoolingModel
from stopline.deployments.fleet.timing.spare_time import SpareTime
from stopline.deployments.messages import (
    Admission,
    EngineStats,
    Failure,
    Output,
    Pooling,
    QueueKey,
    SequenceRequest,
    Step,
)
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.messages.reports import StepLoad, Timing

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}  # on CPU, a larger batch falls out of the cache
_PADDING_TOKENS = {"cpu": 24, "cuda": 2048}
_PARALLEL_PASSES = {"cpu": 4, "cuda": 1}  # more would wait for the interpreter's lock
_NOT_FINITE = Failure(
    "internal", "The model's output is not finite: serve it with dtype=float32 or bfloat16."
)

_Pass = tuple[list[Output], list[Timing]]


class PoolingBackend:
    def __init__(self, spec: PoolingSpec) -> None:
        engine = spec.engine
        self._model = model = PoolingModel(spec)
        self.description = model.description
        self.max_seq_len = model.max_length
        sizes = (
            engine.max_batch_size if model.can_batch else 1,
            engine.max_batch_tokens or _BATCH_TOKENS[engine.device],
            _PADDING_TOKENS[engine.device],
        )
        self._batcher, self._flex_batcher = Batcher(*sizes), Batcher(*sizes)
        self._spare = SpareTime(time.monotonic)
        self._waiting: dict[int, tuple[Input, float]] = {}
        self._queue_keys: dict[int, QueueKey] = {}  # of those that wait
        self._running: set[int] = set()
        self._executor = PassExecutor(_PARALLEL_PASSES[engine.device])
        self._ended: deque[asyncio.Future[_Pass]] = deque()
        self._reported = EngineStats()
        self._has_news = asyncio.Event()

    def submit(self, sequence_id: int, request: SequenceRequest) -> None:
        model, pooling, length = self._model, request.pooling, len(request.prompt_ids)
        assert pooling is not None
        if (pooling.dimensions or 0) > model.width:
            message = f"dimensions is {pooling.dimensions}, but the model's embeddings have {model.width}"
            raise RequestError(message, "dimensions")
        if length > model.max_length:
            raise RequestError(
                f"an input has {length} tokens, but the model has {model.max_length} positions"
            )
        self._waiting[sequence_id] = (request.prompt_ids, pooling), time.monotonic()
        self._queue_keys[sequence_id] = queue_key = request.queue_key
        (self._flex_batcher if queue_key.is_flex else self._batcher).add(sequence_id, length, queue_key)
        self._has_news.set()

    def abort(self, sequence_id: int) -> None:
        self._running.discard(sequence_id)
        if self._waiting.pop(sequence_id, None):
            (self._flex_batcher if self._queue_keys.pop(sequence_id).is_flex else self._batcher).remove(
                sequence_id
            )
            self._has_news.set()

    async def step(self) -> Step:
        self._start_passes()
        while not self._ended and (self._running or len(self._waiting) == self._reported.waiting):
            self._has_news.clear()
            await self._has_news.wait()
            self._start_passes()
        outputs, timings = self._ended.popleft().result() if self._ended else ([], [])
        outputs = [output for output in outputs if output.sequence in self._running]
        self._running.difference_update(output.sequence for output in outputs)
        self._reported = EngineStats(running=len(self._running), waiting=len(self._waiting))
        return Step(outputs, self._reported, timings)

    def close(self) -> None:
        self._executor.close()

    def _start_passes(self) -> None:
        while self._executor.has_room and (ids := self._batcher.take() or self._take_flex()):
            batch = {sequence_id: self._waiting.pop(sequence_id) for sequence_id in ids}
            first, *_ = [self._queue_keys.pop(sequence_id) for sequence_id in ids]
            self._running.update(batch)
            is_last = not (self._waiting if first.is_flex else self._batcher)
            since = time.monotonic() if first.is_flex else batch[ids[0]][1]
            running = self._executor.start(partial(self._run, batch), is_last)
            running.add_done_callback(partial(self._end_pass, first, since))

    def _take_flex(self) -> list[int]:
        """While other requests are expected: one input at a time, on an idle model, with rests between."""
        if not self._flex_batcher or self._spare.allowed_delay_s == math.inf:
            return self._flex_batcher.take()
        if self._running:
            return []
        if rest_s := self._spare.rest_s:
            asyncio.get_running_loop().call_later(rest_s, self._has_news.set)
            return []
        return self._flex_batcher.take(is_single=True)

    def _end_pass(self, first: QueueKey, since: float, ended: asyncio.Future[_Pass]) -> None:
        if first.is_flex:
            self._spare.rest_after(time.monotonic() - since, since)
        else:
            self._spare.note_first_token(first.tenant, time.monotonic() - since)
        self._ended.append(ended)
        self._has_news.set()

    def _run(self, batch: dict[int, tuple[Input, float]]) -> _Pass:
        started = time.monotonic()
        vectors = self._model.run([each for each, _ in batch.values()])
        load = StepLoad.of(((0, len(ids)) for (ids, _), _ in batch.values()), ())
        timing = Timing(load, time.monotonic() - started)
        outputs = [
            self._finish(sequence_id, vector, pooling, started - since)
            for (sequence_id, ((_, pooling), since)), vector in zip(batch.items(), vectors, strict=True)
        ]
        return outputs, [timing]

    def _finish(self, sequence_id: int, vector: np.ndarray, pooling: Pooling, queued_s: float) -> Output:
        vector = vector[: pooling.dimensions]
        if not np.isfinite(vector).all():
            return Output(sequence_id, [], failure=_NOT_FINITE)
        normalizes = self._model.normalizes if pooling.normalize is None else pooling.normalize
        if normalizes and not self._model.is_reranker:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        admission = Admission(queued_s=queued_s)
        return Output(
            sequence_id, [], finished=True, admission=admission, vector=vector.astype("<f4").tobytes()
        )
