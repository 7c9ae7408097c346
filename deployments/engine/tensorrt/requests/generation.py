"""One sequence, from its request to its last output, over as many calls to the library as it takes."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from stopline.deployments.engine.logits.rules import RuleFactory
from stopline.deployments.engine.tensorrt.llm.client import GREEDY, LibraryClient, LibraryRequestError
from stopline.deployments.engine.tensorrt.requests import split
from stopline.deployments.engine.tensorrt.requests.gate import Gate
from stopline.deployments.engine.tensorrt.requests.native import NativeSampling
from stopline.deployments.engine.tensorrt.requests.slices import size_slice
from stopline.deployments.engine.tensorrt.sampling.logprobs import read_entry
from stopline.deployments.engine.tensorrt.sampling.processor import (
    ProcessorConfig,
    RulesProcessor,
    TrackingProcessor,
)
from stopline.deployments.engine.tensorrt.sampling.reports import Report, ReportReceiver
from stopline.deployments.engine.tensorrt.sampling.support import find_unsupported, refusal
from stopline.deployments.messages import Admission, Logprob, Output, Sampling, SequenceRequest
from stopline.deployments.messages.errors import RequestError, ServingError

_MAX_GUESSES = 4  # at the number of a prompt's chunks; after them comes a single token, which needs none


@dataclass
class Shared:
    """What all the sequences of a backend use."""

    library: LibraryClient
    rule_factory: RuleFactory
    processor_config: ProcessorConfig
    receiver: ReportReceiver
    gate: Gate
    is_overlapped: bool
    usual_end: int | None = None  # the ending id that came last


class Generation:
    def __init__(self, shared: Shared, request: SequenceRequest, emit: Callable[[Output], None]) -> None:
        """Raises `RequestError` for what cannot be honoured."""
        if request.images:  # the library takes them only beside a text, and we continue from ids
            raise RequestError(
                "images are not available on TensorRT-LLM: set engine=pytorch on the server", "messages"
            )
        self._shared, self._library, self._request, self._emit = shared, shared.library, request, emit
        self._output_ids = list(request.output_ids)
        self._submitted_at = time.monotonic()
        self._salt = request.cache_seed.hex() or None
        self._prompt_logprobs: list[Logprob] | None = None
        self._native: NativeSampling | None = None
        self._num_chunks = 1
        self._may_borrow, self._num_fetched = True, 0
        self._is_tracked = self._is_finished = self.has_output = False
        self._library.check_length(len(request.prompt_ids) + len(request.output_ids))
        self._unsupported = find_unsupported(request, self._library.native)
        if request.is_lending:
            split.check_movable(self._library, request)
        elif self._unsupported:
            self._turn_to_processor(self._unsupported)

    @property
    def length(self) -> int:
        return len(self._request.prompt_ids) + len(self._output_ids)

    def _turn_to_processor(self, field: str) -> None:
        if self._library.obstacle:
            raise refusal(field, self._library.obstacle)
        self._native = None

    async def run(self, forced_ids: list[int] | None = None) -> None:
        """Emits every output but a failure, which it raises. Cancelling it aborts the library's request."""
        request = self._request
        if request.is_lending:
            for output in await split.read_prompt(self._library, self._shared.gate, request):
                self._emit(output)
            return
        if request.sampling.prompt_logprobs is not None:
            self._prompt_logprobs = await self._score_prompt(request.sampling.prompt_logprobs)
        if len(self._output_ids) >= request.max_tokens:
            self._is_finished = True
            self._send([], 0)
        elif not (self._unsupported or forced_ids):
            factory = self._shared.rule_factory
            build = partial(NativeSampling, request, self._library, factory)
            self._native = await asyncio.to_thread(build) if factory.is_slow(request) else build()
            if self._native.lacks_grammar:
                self._turn_to_processor("grammar")
        num_fruitless = 0
        while not self._is_finished:
            if num_fruitless > _MAX_GUESSES:
                raise ServingError("internal", "TensorRT-LLM does not apply the logits processor.")
            num_made = len(self._output_ids)
            if self._native and request.grammar and num_made:  # the library's grammar cannot go on from here
                self._turn_to_processor("grammar")
            try:
                with self._shared.receiver.open_run() as run:
                    await self._extend(run, num_fruitless, forced_ids)
            except LibraryRequestError:  # a grammar can outgrow the library's limits at any token
                if not (self._native and request.grammar):
                    raise
                await self._shared.gate.probe()  # raises if the fault is the engine's
                self._turn_to_processor("grammar")
            num_fruitless = 0 if len(self._output_ids) > num_made else num_fruitless + 1

    async def _score_prompt(self, num_top: int) -> list[Logprob]:
        """Where one pass is ruled out, the processor forces the prompt, a token at each step."""
        prompt_ids, adapter, salt = self._request.prompt_ids, self._request.adapter, secrets.token_hex(16)
        logprobs = await self._shared.gate.score(prompt_ids, num_top, salt, adapter)
        if logprobs is not None:
            self._salt = salt  # so that the answer reuses these blocks
            return logprobs
        self._turn_to_processor("prompt_logprobs")
        outputs: list[Output] = []
        start = SequenceRequest(prompt_ids=prompt_ids[:1], max_tokens=len(prompt_ids) - 1, adapter=adapter)
        start = replace(start, sampling=Sampling(logprobs=num_top), cache_seed=self._request.cache_seed)
        await Generation(self._shared, start, outputs.append).run(forced_ids=prompt_ids[1:])
        return [logprob for output in outputs for logprob in output.logprobs or ()]

    async def _extend(self, run: int, num_fruitless: int, forced_ids: list[int] | None) -> None:
        """Goes on from the tokens so far, until the end of a slice or a token that has to be made again."""
        shared, library, request, native = self._shared, self._library, self._request, self._native
        start, token_ids = len(self._output_ids), request.prompt_ids + self._output_ids
        room = min(request.max_tokens - start, library.max_seq_len - len(token_ids))
        count = size_slice(library, native, len(token_ids), room, shared.gate.num_tokens)
        count = 1 if num_fruitless == _MAX_GUESSES else count
        guess = 1 if num_fruitless < 2 else self._num_chunks  # at the second try, most of it is cached
        num_chunks = guess if shared.is_overlapped and count > 1 else math.inf
        # The library gets one ending id, since more cost it time at every step. The others end in an abort.
        end_id = min(request.ending_ids, key=lambda each: each != shared.usual_end, default=None)
        sampling, extra = (request.sampling, dict(native.parameters)) if native else (GREEDY, {})
        is_guided = "guided_decoding" in extra
        async with shared.gate.admit(
            len(token_ids) + count, needs_its_row=is_guided or not native
        ) as gate_pass:
            self._is_tracked = not native or (is_guided and gate_pass.may_be_paused and not library.obstacle)
            if self._is_tracked:
                kind = TrackingProcessor if native else partial(RulesProcessor, forced_ids=forced_ids)
                so_far = replace(request, output_ids=list(self._output_ids))
                extra["logits_processor"] = kind(shared.processor_config, run, so_far, num_chunks)
            # A borrowing request has the lender's token already, so it must be left one to make.
            may_borrow, self._may_borrow = self._may_borrow and count > 1, False
            waited_s = time.monotonic() - self._submitted_at
            lent = split.read_loan(library, request, waited_s) if may_borrow else None
            result = library.generate(
                token_ids, count, sampling, end_id, self._salt, True, request.adapter, lent, **extra
            )
            try:
                async for _ in self._borrow(result) if lent else result:  # one object, with everything so far
                    shared.gate.end_prefill(gate_pass)
                    if self._is_tracked and len(self._output_ids) == start:
                        # By the first token, the processor has had each chunk's call and the one after.
                        self._num_chunks = max(1, shared.receiver.count_first_calls(run) - 1)
                        if num_chunks not in (self._num_chunks, math.inf):
                            return
                    # A call that ends short of its count has met the library's own limit.
                    is_last_call = count == room or len(result.outputs[0].token_ids) < count
                    if not self._take(result, run, len(self._output_ids) - start, end_id, is_last_call):
                        return
            finally:
                if not result.finished:
                    result.abort()  # a queued request gets no reply to this, so never wait for one

    async def _borrow(self, result: Any) -> AsyncIterator[Any]:
        """The responses of a request whose blocks another group sends, or none if they do not come."""
        loan = self._request.loan
        if loan and await split.has_arrived(result, loan.patience_s):
            self._num_fetched = len(self._request.prompt_ids)
            yield result
            async for _ in result:
                yield result

    def _take(self, result: Any, run: int, cursor: int, end_id: int | None, is_last_call: bool) -> bool:
        """Sends on the new tokens that can stand. Returns whether to listen for more."""
        made, reports = result.outputs[0], []
        token_ids = made.token_ids[cursor:]
        if made.finish_reason == "stop" and made.token_ids[-1:] != [end_id]:
            token_ids.append(end_id)  # the C++ sampler drops it
        for index, token_id in enumerate(token_ids, cursor):
            entry = made.logprobs[index] if self._native and made.logprobs else None
            if self._is_finished or not (report := self._accept(run, token_id, entry)):
                break
            reports.append(report)
        is_sound = len(reports) == len(token_ids)
        if result.finished and is_sound and is_last_call and not self._is_finished:
            if made.finish_reason != "length":
                raise ServingError("unavailable", f"TensorRT-LLM ended the answer ({made.finish_reason}).")
            if self._request.grammar is not None:  # finishing would say that the grammar is complete
                raise RequestError("The answer outgrew the KV cache before it was complete.", "max_tokens")
            self._is_finished = True  # it fills the KV cache
        if reports or self._is_finished:
            self._send(reports, 0 if self._prompt_logprobs else result.cached_tokens)
        return is_sound and not self._is_finished

    def _accept(self, run: int, token_id: int, entry: Any) -> Report | None:
        """Appends a token to the answer, unless it cannot stand."""
        request, position = self._request, len(self._output_ids)
        report = self._shared.receiver.take(run, position) if self._is_tracked else None
        if self._is_tracked and (report is None or report.is_lost):  # the library has paused the request
            return None
        if self._native is None:
            if report is None or report.token_id != token_id:
                return None
            if report.failure is not None:
                raise ServingError.from_failure(report.failure)
            if report.is_past_end:
                self._is_finished = True
                return None
        elif field := self._native.advance(token_id, position):
            self._turn_to_processor(field)
            return None
        else:
            logprob = entry and read_entry(entry, token_id, request.sampling.logprobs or 0)
            report = Report(run, position, 0, token_id, logprob)
        self._output_ids.append(token_id)
        if is_ending := token_id in request.ending_ids:
            self._shared.usual_end = token_id
        self._is_finished = is_ending or position + 1 >= request.max_tokens
        return report

    def _send(self, reports: list[Report], cached_tokens: int) -> None:
        output = Output(0, [report.token_id for report in reports], self._is_finished)
        if self._request.sampling.logprobs is not None:
            output.logprobs = [report.logprob for report in reports if report.logprob]
        if not self.has_output:
            self.has_output = True
            output.admission = Admission(
                cached_tokens=self._num_fetched or min(cached_tokens, len(self._request.prompt_ids)),
                fetched_tokens=self._num_fetched,
                queued_s=time.monotonic() - self._submitted_at,
                prompt_logprobs=self._prompt_logprobs,
            )
        self._emit(output)
