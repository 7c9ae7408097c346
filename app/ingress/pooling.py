"""The way of a request to embed or rerank: to the preprocessor, and from there straight to an engine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from stopline.app.graph.settings import Settings
from stopline.app.ingress.pipeline import Front, Preprocessor
from stopline.deployments.messages import Failure, ModelInfo
from stopline.deployments.messages.config import RecoveryConfig
from stopline.deployments.messages.errors import ReplicaLostError, ServingError
from stopline.deployments.messages.notices import warn
from stopline.deployments.messages.pooling import PoolingJob, PoolingRequest, Vectors
from stopline.deployments.observability import metrics
from stopline.deployments.postprocess.session import TURNED_AWAY_PAUSES_S

logger = logging.getLogger("ray.serve")

CallEngine = Callable[[PoolingJob], Awaitable[Vectors | Failure]]


class Dispatcher:
    """Stands where a model that generates has its postprocessor."""

    def __init__(self, call_engine: CallEngine, recovery: RecoveryConfig, meter: metrics.Meter) -> None:
        self._call_engine = call_engine
        self._recovery = recovery
        self._meter = meter

    async def run(self, job: PoolingJob) -> Vectors:
        """Raises `ServingError`. A job whose group fails starts again on another."""
        num_resumes, waited_s, pauses = 0, 0.0, iter(TURNED_AWAY_PAUSES_S)
        while isinstance(result := await self._attempt(job), Failure):
            if (
                result.kind == "unavailable"
                and (num_resumes := num_resumes + 1) <= self._recovery.max_resumes
            ):
                logger.warning("request %s: resuming, since %s", job.id, result.message)
                self._meter.record(metrics.RESUMES)
            elif result.kind != "overloaded":
                raise ServingError.from_failure(result)
            elif waited_s > self._recovery.engine_wait_s:
                raise ServingError("unavailable", result.message)
            else:
                await asyncio.sleep(pause_s := next(pauses, TURNED_AWAY_PAUSES_S[-1]))
                waited_s += pause_s
        return result

    async def _attempt(self, job: PoolingJob) -> Vectors | Failure:
        try:
            return await self._call_engine(job)
        except ReplicaLostError as error:
            return error.failure


class PoolingPipeline(Front):
    """The `Service` of an embedder or a reranker."""

    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        preprocessor: Preprocessor,
        dispatcher: Dispatcher,
        is_ready: Callable[[], Awaitable[bool]],
    ) -> None:
        super().__init__(settings, model, preprocessor, is_ready)
        self._dispatcher = dispatcher

    async def pool(self, request: PoolingRequest) -> Vectors:
        if request.task != self.model.task:
            raise self._wrong_task()
        with self._admit():
            texts = request.inputs if request.query is None else (request.query, request.inputs)
            job = await self._prepare(request, texts)
            for warning in job.warnings:
                warn(warning)
            return await self._dispatcher.run(job)
