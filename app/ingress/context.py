"""Fits requests to an engine whose KV cache, sized as it loads, is shorter than the model's context."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from stopline.app.ingress.pipeline import Preprocessor
from stopline.app.ingress.service import Service
from stopline.deployments.messages import Failure, Job, Request
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, ServingError
from stopline.deployments.messages.pooling import PoolingJob, PoolingRequest

_ANSWER_WAIT_S = 0.5  # enough for a group that is running


class ContextFitter:
    """A `Preprocessor` around another. Until a group has answered, the engine itself keeps to its length."""

    def __init__(self, preprocessor: Preprocessor, ask_engine: Callable[[], Awaitable[int | None]]) -> None:
        self._preprocessor = preprocessor
        self._ask_engine = ask_engine
        self._asking: asyncio.Task[None] | None = None
        self._context: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._preprocessor, name)

    def attach(self, service: Service, *, ask_now: bool) -> Service:
        """The service's `model` gets the length too. Asking starts a group, if there is none."""
        self._service = service
        if ask_now:
            self._ask()
        return service

    async def prepare(self, request: Request | PoolingRequest) -> Job | PoolingJob | Failure:
        if self._context is None:
            await asyncio.wait([self._ask()], timeout=_ANSWER_WAIT_S)
        if (context := self._context) is None or not isinstance(request, Request):
            return await self._preprocessor.prepare(request)
        if request.truncate_prompt_tokens == -1:
            request = replace(request, truncate_prompt_tokens=max(1, context - (request.max_tokens or 1)))
        job = await self._preprocessor.prepare(request)
        return _fit(job, context) if isinstance(job, Job) else job

    def _ask(self) -> asyncio.Task[None]:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._learn())
        return self._asking

    async def _learn(self) -> None:
        with contextlib.suppress(ServingError):  # the next request asks again
            if length := await self._ask_engine():
                self._context = min(length, self._service.model.max_seq_len)
                self._service.model = replace(self._service.model, max_seq_len=self._context)


def _fit(job: Job, context: int) -> Job | Failure:
    if (longest := max(len(each.token_ids) for each in job.prompts)) >= context:
        message = (
            f"the prompt has {longest} tokens, which leaves no room for an answer: "
            f"this model's maximum context length is {context} tokens, all that this server's KV cache holds"
        )
        return Failure("invalid", message, "prompt", CONTEXT_OVERFLOW)
    prompts = [
        replace(each, max_tokens=min(each.max_tokens, context - len(each.token_ids))) for each in job.prompts
    ]
    return replace(job, prompts=prompts)
