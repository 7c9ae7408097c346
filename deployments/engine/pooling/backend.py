"""The `Backend` that pools. A step is one batch, and each input ends with its one output."""

import asyncio
import time

import numpy as np

from stopline.deployments.engine.pooling.batching import Batcher
from stopline.deployments.engine.pooling.config import PoolingSpec
from stopline.deployments.engine.pooling.model import Input, PoolingModel
from stopline.deployments.errors import RequestError
from stopline.deployments.messages import (
    Admission,
    EngineStats,
    Failure,
    Output,
    Pooling,
    SequenceRequest,
    Step,
)

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}  # on CPU, a larger batch falls out of the cache
_PADDING_TOKENS = {"cpu": 48, "cuda": 2048}
_NOT_FINITE = Failure(
    "internal", "The model's output is not finite: serve it with dtype=float32 or bfloat16."
)


class PoolingBackend:
    def __init__(self, spec: PoolingSpec) -> None:
        engine = spec.engine
        self._model = model = PoolingModel(spec)
        self.description = model.description
        self._batcher = Batcher(
            engine.max_batch_size if model.can_batch else 1,
            engine.max_batch_tokens or _BATCH_TOKENS[engine.device],
            _PADDING_TOKENS[engine.device],
        )
        self._waiting: dict[int, tuple[Input, float]] = {}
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
        self._batcher.add(sequence_id, length, request.claim)
        self._has_news.set()

    def abort(self, sequence_id: int) -> None:
        self._waiting.pop(sequence_id, None)
        self._batcher.remove(sequence_id)
        self._has_news.set()

    async def step(self) -> Step:
        if not self._waiting:
            await self._has_news.wait()
        self._has_news.clear()
        started = time.monotonic()
        batch = {sequence_id: self._waiting.pop(sequence_id) for sequence_id in self._batcher.take()}
        vectors = self._model.run([each for each, _ in batch.values()]) if batch else []
        outputs = [
            self._finish(sequence_id, vector, pooling, started - since)
            for (sequence_id, ((_, pooling), since)), vector in zip(batch.items(), vectors, strict=True)
        ]
        return Step(outputs, EngineStats(waiting=len(self._waiting)))

    def close(self) -> None:
        """There are no other ranks."""

    def _finish(self, sequence_id: int, vector: np.ndarray, pooling: Pooling, queued_s: float) -> Output:
        vector = vector[: pooling.dimensions]
        if not np.isfinite(vector).all():
            return Output(sequence_id, [], failure=_NOT_FINITE)
        if self._model.normalizes if pooling.normalize is None else pooling.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        admission = Admission(queued_s=queued_s)
        return Output(
            sequence_id, [], finished=True, admission=admission, vector=vector.astype("<f4").tobytes()
        )
