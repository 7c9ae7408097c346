"""Our logits processor: the shared rules and draw, run inside TensorRT-LLM's ranks.

Each sequence's processor is pickled to every rank, and every rank of the last pipeline stage calls its own
copy. They must all make the same edits, so any random draw here is seeded.
"""

import contextlib
import logging
import math
import os
from dataclasses import dataclass

import msgspec
import torch

from stopline.deployments.config import ModelConfig
from stopline.deployments.engine.logits.draw import NO_TOKEN, draw
from stopline.deployments.engine.logits.rules import RuleFactory, Rules, no_token_failure
from stopline.deployments.engine.logits.scores import look_up
from stopline.deployments.engine.tensorrt.reports import Report, send_report
from stopline.deployments.errors import ServingError
from stopline.deployments.messages import Failure, SequenceRequest

logger = logging.getLogger(__name__)

_factories: dict[tuple[ModelConfig, int], RuleFactory] = {}


@dataclass(frozen=True)
class Site:
    """What all the processors of a group have in common."""

    model: ModelConfig
    vocab_size: int
    mailbox_path: str
    reporting_rank: int | None  # None if each rank has sequences of its own

    @property
    def rule_factory(self) -> RuleFactory:
        key = (self.model, self.vocab_size)
        if key not in _factories:
            _factories[key] = RuleFactory(*key)
        return _factories[key]

    def report(self, report: Report) -> None:
        if self.reporting_rank in (None, int(os.environ.get("OMPI_COMM_WORLD_RANK", "0"))):
            send_report(self.mailbox_path, report)


class Processor:
    def __init__(self, site: Site, run: int, request: SequenceRequest, *, draws: bool) -> None:
        """With `draws` it leaves one token possible. Without, TensorRT-LLM samples from the edited logits."""
        self._site = site
        self._run = run
        self._request = request
        self._draws = draws
        self._rules: Rules | None = None  # made in the rank, since rules cannot be pickled
        self._num_seen = 0
        self._failure: Failure | None = None

    def __call__(
        self,
        req_id: int,
        logits: torch.Tensor,
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> None:
        """`logits` is `[1, 1, padded vocabulary]`, and `token_ids[0]` the prompt and the answer so far.

        A prompt in chunks brings one call for each, all with the same ids. This must never raise.
        """
        position = len(token_ids[0]) - len(self._request.prompt_ids)
        stream = torch.cuda.stream(torch.cuda.ExternalStream(stream_ptr)) if stream_ptr else None
        with stream or contextlib.nullcontext():
            row = logits[0, 0]
            report = self._try_to_steer(row, token_ids[0], position)
            if report.token_id is not None or report.failure or report.is_past_end:
                row.fill_(-math.inf)
                row[report.token_id or 0] = 0  # even a token to be thrown away needs a valid distribution
        self._site.report(report)

    def _try_to_steer(self, row: torch.Tensor, token_ids: list[int], position: int) -> Report:
        try:
            if self._failure is None:
                self._catch_up(token_ids)
                return self._steer(row, position)
        except ServingError as error:
            self._failure = error.failure
        except Exception as error:
            logger.exception("The logits processor failed")
            self._failure = Failure("internal", f"The logits processor failed: {type(error).__name__}")
        return Report(self._run, position, failure=self._failure)

    def _catch_up(self, token_ids: list[int]) -> None:
        if not self._num_seen:
            self._rules = self._site.rule_factory.build(self._request)
            self._num_seen = len(self._request.prompt_ids) + len(self._request.output_ids)
        if self._rules is not None:
            for token_id in token_ids[self._num_seen :]:
                self._rules.advance(token_id)
        self._num_seen = len(token_ids)

    def _steer(self, row: torch.Tensor, position: int) -> Report:
        if self._rules is not None and self._rules.is_complete:
            return Report(self._run, position, is_past_end=True)
        sampling, vocab_size = self._request.sampling, self._site.vocab_size
        scores = row[:vocab_size].float()
        logprobs = None if sampling.logprobs is None else scores.log_softmax(-1)
        if logprobs is not None and sampling.logprobs_after_rules:
            scores = logprobs
        if self._rules is not None:
            self._rules.apply(scores)

        if not self._draws:
            peak = scores.max()
            if not peak.isfinite():
                raise ServingError.from_failure(no_token_failure(scores))
            row[:vocab_size] = scores - peak  # so that no temperature can make it overflow
            row[vocab_size:] = -math.inf
            return Report(self._run, position)

        token_id = int(draw(scores[None], [sampling], [position]))
        if token_id == NO_TOKEN:
            raise ServingError.from_failure(no_token_failure(scores))
        report = Report(self._run, position, token_id)
        if logprobs is None:
            return report
        [logprob] = look_up(logprobs[None], [token_id], sampling.logprobs or 0)
        return msgspec.structs.replace(report, logprob=logprob)
