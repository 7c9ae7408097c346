"""One choice of a job: takes an engine's outputs and gives the deltas that a client sees."""

import time
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from stopline.deployments.messages import (
    Admission,
    Delta,
    Explanation,
    Finish,
    Job,
    Logprob,
    Output,
    PreparedPrompt,
    ScoredToken,
    Token,
)
from stopline.deployments.messages.control import ABORTED
from stopline.deployments.model.dialect.reading.parser import CallParser
from stopline.deployments.postprocess.answers.explanation import summarize
from stopline.deployments.postprocess.text.chain import Chain, Ending


class Choice:
    def __init__(
        self, index: int, job: Job, prompt: PreparedPrompt, chain: Chain, token: Callable[[int], Token]
    ) -> None:
        self._index = index
        self._job = job
        self._token = token
        self._tool_parser = CallParser(prompt.calls, job.tenant) if prompt.calls else None
        self._logprobs: list[Logprob] | None = None if job.sampling.logprobs is None else []  # not yet sent
        self._num_sent = 0
        self._has_started = False
        # Only a prompt's first choice has it scored. The ingress gives the others the same scores.
        self._prompt_logprobs = None if index % job.n else job.sampling.prompt_logprobs
        self.prompt = prompt
        self.chain = chain
        self.token_ids: list[int] = []
        self.admission: Admission | None = None
        self.first_token_at: float | None = None

    @property
    def prompt_logprobs(self) -> int | None:
        """What to ask of an engine."""
        return None if self.admission else self._prompt_logprobs

    def feed(self, output: Output) -> Delta | None:
        """Gives no delta while there is nothing to show, except the first, which lets a reply begin."""
        chain = self.chain
        if output.admission:
            chain.limit_to(output.admission.max_seq_len)
        if not self.token_ids:
            self.admission = self.admission or output.admission
            if output.token_ids:
                self.first_token_at = self.first_token_at or time.time()
        self.token_ids += output.token_ids
        if output.logprobs and self._logprobs is not None:
            self._logprobs += output.logprobs
        for token_id in output.token_ids:
            chain.feed(token_id)
            if chain.ending:
                break
        if output.finished:
            # Before its limit and on no ending id, only a complete grammar ends a sequence.
            has_room = len(self.token_ids) < chain.max_tokens
            chain.close("format" if self.prompt.grammar and has_room else "max_tokens")
        if self._job.stream or chain.ending or not self._has_started:
            return self._take_delta()
        return None

    def expire(self, stop_reason: str | None) -> Delta:
        self.chain.close("abort" if stop_reason == ABORTED else "timeout", stop_reason)
        delta = self._take_delta()
        assert delta is not None, "an ending always makes a delta"
        return delta

    def pad(self, stop_reason: str | None) -> Delta:
        """What stands for a beam that was not found."""
        size = len(self.prompt.token_ids)
        finish = Finish(reason="length", stop_reason=stop_reason, prompt_tokens=size, completion_tokens=0)
        return Delta(self._index, finish=finish, is_padding=True)

    def _take_delta(self) -> Delta | None:
        chain = self.chain
        delta = Delta(self._index, chain.take_text(), reasoning=chain.take_reasoning())
        if self._tool_parser:
            delta.text, delta.tool_calls = self._tool_parser.feed(delta.text)
            if chain.ending:
                text, calls = self._tool_parser.finish()
                delta.extend(Delta(self._index, text, tool_calls=calls))
        if chain.ending:
            delta.finish = self._finish(chain.ending)
        if not self._has_started:
            self._has_started = True
            delta.text = self.prompt.echo + delta.text
            delta.prompt_logprobs = self._score_prompt()
            delta.admission = self.admission and replace(self.admission, prompt_logprobs=None)
        elif not (delta.text or delta.reasoning or delta.tool_calls or delta.finish):
            return None
        delta.token_ids = self.token_ids[self._num_sent : chain.num_tokens]
        self._num_sent = chain.num_tokens
        if self._logprobs is not None:
            delta.logprobs = list(map(self._score, delta.token_ids, self._logprobs))
            del self._logprobs[: len(delta.token_ids)]
        return delta

    def _score(self, token_id: int, logprob: Logprob) -> ScoredToken:
        top = [(self._token(other), value) for other, value in logprob.top]
        return ScoredToken(self._token(token_id), logprob.value, top, logprob.rank)

    def _score_prompt(self) -> list[ScoredToken] | None:
        if self._prompt_logprobs is None or self.admission is None:
            return None
        first, *rest = self.prompt.token_ids
        scored = map(self._score, rest, self.admission.prompt_logprobs or [])
        return [ScoredToken(self._token(first), None, []), *scored]

    def _finish(self, ending: Ending) -> Finish:
        reason: Literal["stop", "length", "tool_calls"] = ending.finish_reason
        if self._tool_parser and reason == "stop":
            if self._tool_parser.in_call:
                reason = "length"
            elif self._tool_parser.num_complete_calls:
                reason = "tool_calls"
        return Finish(
            reason=reason,
            stop_reason=ending.stop_reason,
            matched_string=ending.cause == "string",
            is_aborted=ending.cause == "abort",
            prompt_tokens=len(self.prompt.token_ids),
            completion_tokens=self.chain.num_tokens,
            cached_tokens=self.admission.cached_tokens if self.admission else 0,
            reasoning_tokens=self.chain.num_reasoning_tokens,
            explanation=self._explain(ending) if self._job.explain else None,
        )

    def _explain(self, ending: Ending) -> Explanation:
        total_s = time.time() - self._job.arrived_at
        return Explanation(
            summary=summarize(ending, self.chain.num_tokens),
            prompt_tokens=list(map(self._token, self.prompt.token_ids)),
            tokens=list(map(self._token, self.token_ids[: self.chain.num_tokens])),
            matched_text=ending.matched_text,
            cut_text=ending.cut_text,
            queued_s=self.admission.queued_s if self.admission else total_s,
            first_token_s=self.first_token_at and self.first_token_at - self._job.arrived_at,
            total_s=total_s,
            prompt_source=self.admission.source if self.admission else "local",
            fetched_tokens=self.admission.fetched_tokens if self.admission else 0,
        )
