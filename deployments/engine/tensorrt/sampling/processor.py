"""Our logits processor: the shared rules and draw, run inside TensorRT-LLM's ranks.

It leaves one token possible, and so knows the answer even under the overlap scheduler, which shows it the
tokens a step late. Every rank of the last pipeline stage calls a copy of its own, so every draw is seeded.
"""

import contextlib
import logging
import math
import os
import secrets
from dataclasses import dataclass
from functools import cache

import torch
from msgspec.structs import replace

from stopline.deployments.engine.logits.draw import NO_TOKEN, draw
from stopline.deployments.engine.logits.rules import RuleFactory, Rules, no_token_failure
from stopline.deployments.engine.logits.scores import look_up, process_logprobs
from stopline.deployments.engine.tensorrt.sampling.reports import Report, send_report
from stopline.deployments.messages import Failure, SequenceRequest
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import ServingError

logger = logging.getLogger(__name__)

get_rule_factory = cache(RuleFactory)


@dataclass(frozen=True)
class ProcessorConfig:
    """What all the processors of a group have in common."""

    model: ModelConfig
    vocab_size: int
    receiver_path: str
    reporting_rank: int | None  # None if each rank has sequences of its own


@dataclass
class TrackingProcessor:
    """A processor that edits nothing, and reports each call.

    When the library resumes a request that it has paused, it skips one call, and starts its grammar again.
    """

    config: ProcessorConfig
    run: int
    request: SequenceRequest
    # Each chunk of a prompt brings a call with the same ids, and under overlap so does the step after them.
    # Nothing tells those apart. So this is a guess, which the backend checks against the reports' count.
    num_chunks: float = math.inf

    def __post_init__(self) -> None:
        self._last: Report | None = None

    def __call__(
        self, req_id: int, logits: torch.Tensor, token_ids: list[list[int]], stream_ptr: int | None, _: object
    ) -> None:
        """`logits` is `[1, 1, padded vocabulary]`. This must never raise."""
        last = self._last
        report = self._last = self._locate(len(token_ids[0]) - len(self.request.prompt_ids), last)
        if not report.is_lost:
            self._edit(logits, stream_ptr, report, last)
        if self.config.reporting_rank in (None, int(os.environ.get("OMPI_COMM_WORLD_RANK", "0"))):
            send_report(self.config.receiver_path, report)

    def _locate(self, num_seen: int, last: Report | None) -> Report:
        start = len(self.request.output_ids)
        is_first = num_seen == start
        num_first_calls = is_first + (last.num_first_calls if last else 0)
        if last is None:
            return Report(self.run, start, num_first_calls)
        position = start if is_first and num_first_calls <= self.num_chunks else last.position + 1
        lag = self.num_chunks != math.inf  # which is a guess only under overlap
        is_lost = last.is_lost or not (is_first or position == num_seen + lag)
        return Report(self.run, position, num_first_calls, failure=last.failure, is_lost=is_lost)

    def _edit(
        self, logits: torch.Tensor, stream_ptr: int | None, report: Report, last: Report | None
    ) -> None:
        pass


@dataclass
class RulesProcessor(TrackingProcessor):
    forced_ids: list[int] | None = None  # the tokens to score, in place of a draw

    def __post_init__(self) -> None:
        super().__post_init__()
        self._rules: Rules | None = None  # made in the rank, since rules cannot be pickled
        if (sampling := self.request.sampling).seed is None:
            self.request = replace(self.request, sampling=replace(sampling, seed=secrets.randbits(63)))

    def _edit(
        self, logits: torch.Tensor, stream_ptr: int | None, report: Report, last: Report | None
    ) -> None:
        stream = torch.cuda.stream(torch.cuda.ExternalStream(stream_ptr)) if stream_ptr else None
        with stream or contextlib.nullcontext():
            try:
                if report.failure is None:
                    self._choose(logits[0, 0, : self.config.vocab_size].float(), report, last)
            except ServingError as error:
                report.failure = error.failure
            except Exception as error:
                logger.exception("The logits processor failed")
                report.failure = Failure("internal", f"The logits processor failed: {type(error).__name__}")
            logits.fill_(-math.inf)[0, 0, report.token_id] = 0

    def _choose(self, scores: torch.Tensor, report: Report, last: Report | None) -> None:
        if last is None:
            self._rules = get_rule_factory(self.config.model, self.config.vocab_size).build(self.request)
        elif self._rules and report.position > last.position:
            self._rules.advance(last.token_id)
        if self._rules and self._rules.is_complete:
            report.is_past_end = True
            return
        sampling = self.request.sampling
        logprobs = None if sampling.logprobs is None else scores.log_softmax(-1)
        if logprobs is not None and sampling.logprobs_after_rules:
            scores = logprobs
        if self._rules:
            self._rules.apply(scores)
        position = report.position
        token_id = (
            self.forced_ids[position] if self.forced_ids else int(draw(scores[None], [sampling], [position]))
        )
        if token_id == NO_TOKEN:
            raise ServingError.from_failure(no_token_failure(scores))
        report.token_id = token_id
        if sampling.has_processed_logprobs:
            logprobs = process_logprobs(scores, sampling, token_id)
        if logprobs is not None:
            [report.logprob] = look_up(logprobs[None], [token_id], sampling.logprobs or 0)
