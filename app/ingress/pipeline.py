"""The ingress's logic: takes a request through the stages, and hands its deltas to an API."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from stopline.app.graph.settings import Settings
from stopline.app.ingress.backlog import Backlog
from stopline.app.ingress.checks import Checker
from stopline.app.ingress.relay import MAX_ATTEMPTS
from stopline.deployments.messages import Delta, Failure, Job, ModelInfo, Prompt, Request, Token
from stopline.deployments.messages.errors import ReplicaLostError, RequestError, ServingError
from stopline.deployments.messages.notices import warn
from stopline.deployments.messages.pooling import PoolingJob, PoolingRequest, Vectors
from stopline.deployments.preprocess.workers.threads import Lane

logger = logging.getLogger("ray.serve")

Result = TypeVar("Result")

_USES = {
    "generate": "only generates text: use /v1/chat/completions or /v1/completions",
    "embed": "only embeds: use /v1/embeddings",
    "rerank": "only reranks: use /v1/rerank",
}


class Preprocessor(Protocol):
    async def prepare(self, request: Request | PoolingRequest) -> Job | PoolingJob | Failure: ...

    async def tokenize(self, prompt: Prompt) -> list[Token] | Failure: ...

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str | Failure: ...


class Postprocessor(Protocol):
    async def answer(self, job: Job, emit: Callable[[Delta], None]) -> list[Delta]:
        """Streams to `emit`, or returns the whole answers. Raises `ServingError`."""


class Front:
    """What the `Service` of any model does, whatever its task. It refuses the tasks themselves."""

    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        preprocessor: Preprocessor,
        is_ready: Callable[[], Awaitable[bool]],
    ) -> None:
        self.settings = settings
        self.model = model
        self._preprocessor = preprocessor
        self._is_ready = is_ready
        self._is_closed = False
        self._num_open = 0

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        raise self._wrong_task()
        yield  # type: ignore[unreachable]

    async def pool(self, request: PoolingRequest) -> Vectors:
        raise self._wrong_task()

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        with self._admit():
            return await _ask(self._preprocessor.tokenize, prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        with self._admit():
            return await _ask(self._preprocessor.detokenize, token_ids, skip_special_tokens)

    async def is_ready(self) -> bool:
        return not self._is_closed and await self._is_ready()

    def stop_admitting(self) -> int:
        self._is_closed = True
        return self._num_open

    @contextmanager
    def _admit(self) -> Iterator[None]:
        if self._is_closed:
            raise ServingError("unavailable", "the server is shutting down")
        if self._num_open >= self.settings.max_open_requests:
            raise ServingError("overloaded", f"the server is full, with {self._num_open} open requests")
        self._num_open += 1
        try:
            yield
        finally:
            self._num_open -= 1

    async def _prepare(self, request: Request | PoolingRequest, texts: object) -> Any:
        if self.settings.log_prompts:
            logger.info("request %s: accepted %a", request.id, texts)
        else:
            logger.info("request %s: accepted", request.id)
        return await _ask(self._preprocessor.prepare, request)

    def _wrong_task(self) -> RequestError:
        return RequestError(f"model {self.settings.model_names[0]!r} {_USES[self.model.task]}", "model")


class Pipeline(Front):
    """The `Service` of a model that generates."""

    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        preprocessor: Preprocessor,
        postprocessor: Postprocessor,
        is_ready: Callable[[], Awaitable[bool]],
    ) -> None:
        super().__init__(settings, model, preprocessor, is_ready)
        self._postprocessor = postprocessor
        self._checks = Lane("check")

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        with self._admit():
            job: Job = await self._prepare(request, request.prompts)
            for warning in job.warnings:
                warn(warning)
            backlog, checker = Backlog(job), Checker.of(job, self._checks)
            if not request.stream:
                for answer in await self._postprocessor.answer(job, backlog.add):
                    backlog.share_scores(answer)
                    if checker:
                        await checker.feed(answer)
                    yield answer
                return
            streaming = asyncio.create_task(self._postprocessor.answer(job, backlog.add))
            streaming.add_done_callback(lambda _: backlog.wake())
            try:
                while backlog.deltas or not streaming.done():
                    if backlog.deltas:
                        delta = backlog.pop()
                        if checker:
                            await checker.feed(delta)
                        yield delta
                    else:
                        await backlog.wait()
                streaming.result()
            finally:
                if not streaming.cancel() and not streaming.cancelled():
                    streaming.exception()  # seen, even if the client left first


async def _ask(stage: Callable[..., Awaitable[Result | Failure]], *arguments: Any) -> Result:
    for attempts_left in reversed(range(MAX_ATTEMPTS)):
        try:
            result = await stage(*arguments)
            break
        except ReplicaLostError:
            if not attempts_left:
                raise
    if isinstance(result, Failure):
        raise ServingError.from_failure(result)
    return result
