"""The ingress's logic: takes a request through the stages, and hands its deltas to an API."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from stopline.app.graph.settings import Settings
from stopline.app.ingress.request.backlog import Backlog
from stopline.app.ingress.request.checks import make_checkers
from stopline.app.ingress.request.tracing import trace_request
from stopline.app.ingress.tenancy.billing import Bill
from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.deployments.fleet.traces.recording import TraceRecorder
from stopline.deployments.messages import Delta, Job, ModelInfo, Progress, Prompt, Request, Token
from stopline.deployments.messages.config import TracingConfig
from stopline.deployments.messages.errors import RequestError, ServingError
from stopline.deployments.messages.notices import warn
from stopline.deployments.observability import trail
from stopline.deployments.observability.tracing import make_tracer, traced
from stopline.deployments.preprocess.workers.threads import FairThreadPool

_USES = {
    "generate": "only generates text: use /v1/chat/completions or /v1/completions",
    "embed": "only embeds: use /v1/embeddings",
    "rerank": "only reranks: use /v1/rerank",
}


class PreprocessClient(Protocol):
    """A `PreprocessStage`, here or in another process."""

    async def prepare(self, request: Request) -> Job: ...

    async def tokenize(self, prompt: Prompt) -> list[Token]: ...

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str: ...


class PostprocessClient(Protocol):
    """A `PostprocessStage`, here or in another process."""

    async def answer(
        self,
        job: Job,
        emit: Callable[[Delta], None],
        on_made: Callable[[int], None],
        progress: dict[int, Progress],
    ) -> None: ...


class Stages(NamedTuple):
    """All that the ingress asks of a model's stages. Every call may raise `ServingError`."""

    preprocessor: PreprocessClient
    postprocessor: PostprocessClient
    are_ready: Callable[[], Awaitable[bool]]
    get_max_seq_len: Callable[[], Awaitable[int | None]]  # of an engine group; starts one if there is none


class Pipeline:
    """The `Service` of a model, whatever its task."""

    def __init__(
        self,
        settings: Settings,
        model: ModelInfo,
        stages: Stages,
        ledger: Ledger,
        recorder: TraceRecorder | None = None,
    ) -> None:
        self.settings = settings
        self.model = model
        self._name = settings.model_names[0]
        self._stages = stages
        self._ledger = ledger
        self._recorder = recorder
        self._tracer = tracer = make_tracer(settings.part(TracingConfig), self._name)
        self._preprocess = traced(tracer, "preprocess", stages.preprocessor.prepare)
        answer = stages.postprocessor.answer
        self._postprocess = traced(tracer, "postprocess", answer) if model.task == "generate" else answer
        self._checks = FairThreadPool("check")
        self._context_length = model.max_seq_len
        self._engine_length: int | None = None
        self._is_closed = False
        self._num_open = self._num_flex = 0

    async def generate(self, request: Request, delivered: Delta | None = None) -> AsyncGenerator[Delta, None]:
        name = request.adapter.name if request.adapter else self._name
        if request.task != self.model.task:
            raise RequestError(f"model {name!r} {_USES[self.model.task]}", "model")
        ledger, is_flex = self._ledger, request.is_flex
        admitting = ledger.admit_flex(self._name) if is_flex else ledger.admit(self._name, request.arrived_at)
        async with admitting as tenant:
            request = replace(request, tenant=tenant.name)
            tracing = trace_request(self._tracer, request, name) if self._tracer else nullcontext()
            with tracing as span, self._admit(is_flex):
                job = await self._prepare(replace(request, trace=span.headers) if span else request)
                backlog, checkers = Backlog(job), make_checkers(job, self._checks)
                if delivered and checkers:
                    await checkers[0].feed(delivered)
                answering = asyncio.create_task(self._answer(job, backlog, delivered))
                answering.add_done_callback(backlog.wake)
                try:
                    while backlog.deltas or not answering.done():
                        if not backlog.deltas:
                            await backlog.wait()
                            continue
                        delta = backlog.pop()
                        if checkers:
                            await checkers[delta.index].feed(delta)
                        if span:
                            span.record(delta)
                        yield delta
                    answering.result()
                    self._ledger.count_time(self._name, time.time() - request.arrived_at)
                finally:
                    if not answering.cancel() and not answering.cancelled():
                        answering.exception()  # seen, even if the client left first

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        async with self._ledger.admit(self._name):
            with self._admit():
                return await self._stages.preprocessor.tokenize(prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        async with self._ledger.admit(self._name):
            with self._admit():
                return await self._stages.preprocessor.detokenize(token_ids, skip_special_tokens)

    async def is_ready(self) -> bool:
        return not self._is_closed and await self._stages.are_ready()

    def stop_admitting(self) -> int:
        """Refuses requests from now on. Returns how many are still open."""
        self._is_closed = True
        return self.num_open

    @property
    def num_open(self) -> int:
        return self._num_open + self._num_flex

    @property
    def is_full(self) -> bool:
        return self._num_open >= self.settings.max_open_requests

    async def learn_max_seq_len(self) -> None:
        """An engine that sizes its KV cache as it loads may hold less than the context."""
        if self._engine_length is None:
            with suppress(ServingError):  # the engine keeps to its length all the same
                self._set_max_seq_len(await self._stages.get_max_seq_len())

    def _set_max_seq_len(self, length: int | None) -> None:
        if length and length != self._engine_length:
            self._engine_length = length
            self.model = replace(self.model, max_seq_len=min(length, self._context_length))

    @contextmanager
    def _admit(self, is_flex: bool = False) -> Iterator[None]:
        if self._is_closed:
            raise ServingError("unavailable", "the server is shutting down")
        if self.is_full:
            raise ServingError("overloaded", f"the server is full, with {self._num_open} open requests")
        self._num_open += not is_flex
        self._num_flex += is_flex
        self._ledger.count_open(self._name, 1)
        try:
            yield
        finally:
            self._num_open -= not is_flex
            self._num_flex -= is_flex
            self._ledger.count_open(self._name, -1)

    async def _prepare(self, request: Request) -> Job:
        if self.settings.log_prompts:
            query = [request.pooling.query] if request.pooling and request.pooling.query else []
            trail.note(request.id, f"accepted {[*query, *request.prompts]!a}")
        else:
            trail.note(request.id, "accepted")
        if request.sampling.logprobs is not None and request.sampling.logprobs_mode is None:
            sampling = replace(request.sampling, logprobs_mode=self.settings.logprobs_mode)
            request = replace(request, sampling=sampling)
        if request.truncate_history or request.truncate_prompt_tokens == -1:
            await self.learn_max_seq_len()
        request = replace(request, max_seq_len=self.model.max_seq_len, hold_s=self.settings.hold_s)
        job: Job = await self._preprocess(request)
        self._ledger.bill_prompt(job.queue_key, self._name, job.num_prompt_tokens)
        for warning in job.warnings:
            warn(warning)
        return job

    async def _answer(self, job: Job, backlog: Backlog, delivered: Delta | None) -> None:
        bill = Bill(self._ledger, job.tenant, self._name)
        progress: dict[int, Progress] = {}
        if delivered:
            progress.setdefault(0, Progress()).add(delivered)

        def emit(delta: Delta) -> None:
            if delta.admission:
                self._set_max_seq_len(delta.admission.max_seq_len)
            bill.add(delta)
            backlog.add(delta)

        try:
            await self._postprocess(job, emit, bill.raise_to, progress)
        finally:
            bill.close()
            if self._recorder and not job.queue_key.is_flex:
                self._recorder.record(job, bill.num_charged)
