"""One sequence, from its request to its last output, over as many calls to the library as it takes."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from stopline.deployments.engine.tensorrt import scores
from stopline.deployments.engine.tensorrt.engine import GREEDY, Engine
from stopline.deployments.engine.tensorrt.gate import Gate
from stopline.deployments.engine.tensorrt.processor import Processor, Site
from stopline.deployments.engine.tensorrt.reports import Mailbox
from stopline.deployments.engine.tensorrt.support import is_greedy, needs_processor, refusal
from stopline.deployments.errors import CONTEXT_OVERFLOW, RequestError, ServingError
from stopline.deployments.messages import Admission, Logprob, Output, SequenceRequest

# An aborted request may stay for another step, and the library need not say when it has gone.
_ABORT_GRACE_S = 1.0


@dataclass(frozen=True)
class Shared:
    """What all the sequences of a backend use."""

    engine: Engine
    site: Site
    mailbox: Mailbox
    # The library finds a processor's logits by its request's place in the batch. That is the wrong row
    # whenever a neighbour asks for a row per prompt token, so the two take turns.
    gate: Gate
    scoring_lock: asyncio.Lock  # the library reserves no memory for a prompt's logits, so one at a time
    emit: Callable[[Output], None]


class Generation:
    def __init__(self, shared: Shared, sequence_id: int, request: SequenceRequest) -> None:
        """Raises `RequestError` for what cannot be honoured."""
        self._shared = shared
        self._engine = shared.engine
        self._id = sequence_id
        self._is_steered = needs_processor(request, self._engine.setup)
        self._request = request
        self._check_length()
        self._output_ids = list(request.output_ids)
        self._submitted_at = time.monotonic()
        self._admission: Admission | None = None
        self._cache_salt: str | None = None
        self._is_finished = False
        self.has_output = False

    def _check_length(self) -> None:
        engine, request = self._engine, self._request
        length = len(request.prompt_ids) + len(request.output_ids)
        if not request.prompt_ids:
            raise RequestError("The prompt is empty.", "prompt")
        if length >= engine.max_seq_len:
            raise RequestError(
                f"The prompt has {length} tokens, but the KV cache holds {engine.max_seq_len} "
                "for prompt and answer together.",
                "prompt",
                CONTEXT_OVERFLOW,
            )
        if engine.max_prompt_tokens is not None and length > engine.max_prompt_tokens:
            raise RequestError(
                f"The prompt has {length} tokens, but without chunked_prefill this server takes "
                f"{engine.max_prompt_tokens} (max_batch_tokens).",
                "prompt",
                CONTEXT_OVERFLOW,
            )
        if request.sampling.prompt_logprobs is not None:
            scores.check_prompt(engine, request.prompt_ids)

    async def run(self) -> None:
        """Emits every output but a failure, which it raises. Cancelling it aborts the library's request."""
        if self._request.sampling.prompt_logprobs is not None:
            await self._score_prompt(self._request.sampling.prompt_logprobs)
        if len(self._output_ids) >= self._request.max_tokens:
            self._is_finished = True
            self._emit([], [], cached_tokens=0)
        num_fruitless = 0
        while not self._is_finished:
            num_made = len(self._output_ids)
            await self._extend()
            num_fruitless = 0 if self._is_finished or len(self._output_ids) > num_made else num_fruitless + 1
            if num_fruitless > 2:
                raise ServingError("internal", "TensorRT-LLM does not apply the logits processor.")

    @contextlib.asynccontextmanager
    async def _call(self, kind: str | None, start: Callable[[], Any]) -> AsyncIterator[Any]:
        """The library's result, which is aborted if the block leaves it unfinished."""
        gate, grace_s = self._shared.gate, 0.0
        if kind:
            await gate.enter(kind)
        try:
            result = start()
            try:
                yield result
            finally:
                if not result.finished:
                    grace_s = _ABORT_GRACE_S
                    result.abort()  # a queued request gets no reply to this, so never wait for one
        finally:
            if kind:
                asyncio.get_running_loop().call_later(grace_s, gate.leave)

    async def _score_prompt(self, num_top: int) -> None:
        # Reused blocks come without logits. A new salt finds none, yet lets the answer reuse these.
        self._cache_salt = secrets.token_hex(16)
        engine, prompt_ids = self._engine, self._request.prompt_ids
        asked = scores.prompt_parameters(engine, num_top)
        start = partial(engine.generate, prompt_ids, 1, cache_salt=self._cache_salt, **asked)
        async with self._shared.scoring_lock:
            async with self._call("scoring", start) as result:
                await result.aresult()
            logprobs = await asyncio.to_thread(scores.read_prompt, engine, result, prompt_ids, num_top)
        self._admission = Admission(queued_s=time.monotonic() - self._submitted_at, prompt_logprobs=logprobs)

    async def _extend(self) -> None:
        """Goes on from the tokens so far, until the end or a token that has to be made again."""
        with self._shared.mailbox.open_run() as run:
            async with self._call(
                "steered" if self._is_steered else None, partial(self._start, run)
            ) as result:
                cursor = 0
                async for _ in result:  # always the same object, with everything so far
                    completion = result.outputs[0]
                    token_ids = completion.token_ids[cursor:]
                    if completion.finish_reason == "stop" and not self._has_ended(completion.token_ids):
                        token_ids.append(self._request.ending_ids[0])  # the C++ sampler drops `end_id`
                    kept_ids, logprobs = self._accept(run, token_ids, completion.logprobs, cursor)
                    cursor += len(token_ids)
                    is_sound = len(kept_ids) == len(token_ids)
                    if result.finished and is_sound and not self._is_finished:
                        self._finish_early(completion.finish_reason)
                    if kept_ids or self._is_finished:
                        self._emit(kept_ids, logprobs, result.cached_tokens)
                    if self._is_finished or not is_sound:
                        return

    def _has_ended(self, token_ids: list[int]) -> bool:
        return bool(token_ids) and token_ids[-1] in self._request.ending_ids

    def _start(self, run: int) -> Any:
        request = replace(self._request, output_ids=list(self._output_ids))
        sampling, extra = request.sampling, dict[str, Any]()
        if self._is_steered:
            shapes_the_draw = not is_greedy(sampling) and (sampling.seed is not None or sampling.min_p > 0)
            draws = shapes_the_draw or sampling.logprobs is not None
            if sampling.seed is None:
                request = replace(request, sampling=replace(sampling, seed=secrets.randbits(63)))
            extra["logits_processor"] = Processor(self._shared.site, run, request, draws=draws)
            sampling = GREEDY if draws else sampling
        elif sampling.logprobs is not None:
            extra["logprobs"] = max(1, sampling.logprobs)  # 0 may mean none at all
        room = self._engine.max_seq_len - len(request.prompt_ids)  # more would never be scheduled
        return self._engine.generate(
            request.prompt_ids + request.output_ids,
            min(request.max_tokens, room) - len(request.output_ids),
            sampling,
            request.ending_ids,
            streaming=True,
            cache_salt=self._cache_salt,
            **extra,
        )

    def _accept(
        self, run: int, token_ids: list[int], entries: list[Any], cursor: int
    ) -> tuple[list[int], list[Logprob]]:
        """Appends tokens to the answer, up to its end or to the first that cannot stand."""
        request, start = self._request, len(self._output_ids)
        logprobs = []
        for index, token_id in enumerate(token_ids, cursor):
            is_ending = token_id in request.ending_ids
            if self._is_steered:
                report = self._shared.mailbox.take(run, len(self._output_ids))
                # The library skips the processor for one token when it resumes a request that it paused.
                if report is None or report.token_id not in (None, token_id):
                    break
                if report.failure is not None:
                    raise ServingError.from_failure(report.failure)
                if report.is_past_end:
                    self._is_finished = True
                    break
                if report.logprob is not None:
                    logprobs.append(report.logprob)
            elif is_ending and len(self._output_ids) < request.sampling.min_tokens:
                if self._engine.setup.obstacle:
                    raise refusal("min_tokens", self._engine.setup)
                self._is_steered = True
                break
            elif request.sampling.logprobs is not None:
                logprobs.append(scores.read_entry(entries[index], token_id, request.sampling.logprobs))
            self._output_ids.append(token_id)
            if is_ending or len(self._output_ids) >= request.max_tokens:
                self._is_finished = True
                break
        return self._output_ids[start:], logprobs

    def _finish_early(self, reason: str | None) -> None:
        if reason != "length":
            raise ServingError("unavailable", f"TensorRT-LLM ended the answer early ({reason}).")
        if self._request.grammar is not None:  # finishing would say that the grammar is complete
            raise RequestError(
                "The answer outgrew the KV cache before its format was complete.", "max_tokens"
            )
        self._is_finished = True  # it fills the KV cache

    def _emit(self, token_ids: list[int], logprobs: list[Logprob], cached_tokens: int) -> None:
        output = Output(self._id, token_ids, self._is_finished)
        if self._request.sampling.logprobs is not None:
            output.logprobs = logprobs
        if not self.has_output:
            self.has_output = True
            output.admission = self._admission or Admission(
                cached_tokens=min(cached_tokens, len(self._request.prompt_ids)),
                queued_s=time.monotonic() - self._submitted_at,
            )
        self._shared.emit(output)
