import asyncio
import queue
from dataclasses import dataclass, field
from typing import Any

import torch


class RequestError(RuntimeError):
    pass


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass
class Response:
    id: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] | None = None
    context_logits: Any = None
    cached_tokens: int = 0
    finish_reason: str | None = None
    error: str | None = None
    disaggregated_params: Any = None


@dataclass
class CompletionOutput:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    disaggregated_params: Any = None


class RequestOutput:
    """One object, changed in place by each response. Leaving the iteration aborts nothing."""

    def __init__(self, abort):
        self.abort = abort
        self.outputs = [CompletionOutput()]
        self.context_logits = None
        self.cached_tokens = 0
        self.finished = False
        try:
            self.loop, self.queue = asyncio.get_running_loop(), asyncio.Queue()
        except RuntimeError:
            self.loop, self.queue = None, queue.Queue()

    def _apply(self, response):
        self.finished = bool(response.error or response.finish_reason)
        if response.error:
            raise RequestError(response.error)
        output = self.outputs[0]
        output.token_ids += response.token_ids
        output.logprobs += response.logprobs
        output.prompt_logprobs = response.prompt_logprobs
        output.finish_reason = response.finish_reason
        output.disaggregated_params = response.disaggregated_params
        if response.context_logits is not None:
            self.context_logits = torch.from_numpy(response.context_logits)
        self.cached_tokens = response.cached_tokens

    def __aiter__(self):
        assert self.loop is not None, "The asyncio event loop was not present during initialization"
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        self._apply(await self.queue.get())
        return self

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def result(self):
        assert self.loop is None, "The blocking API was used inside an event loop"
        while not self.finished:
            self._apply(self.queue.get())
        return self
