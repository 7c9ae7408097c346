"""Beam search above the engine, so that every beam obeys the same stops as any other answer.

Each round asks for one token of each live beam, with its likeliest alternatives; the engine's prefix cache
makes that one step's work. Ranking and early stopping are those of transformers' default beam search.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct

from stopline.deployments.messages import (
    Admission,
    Beams,
    Delta,
    Job,
    Logprob,
    Output,
    Progress,
    Sampling,
    SequenceRequest,
)
from stopline.deployments.messages.control import ABORTED
from stopline.deployments.messages.errors import RequestError, ServingError
from stopline.deployments.postprocess.answers.choice import Choice
from stopline.deployments.postprocess.answers.choices import Timeout
from stopline.deployments.postprocess.text.chain import Chain

_MAX_EXPONENT = 600.0  # so that no length penalty overflows a float


class _Beam(Struct, frozen=True):
    chain: Chain  # only finds the end; the winners' text is made afresh
    token_ids: list[int]
    logprobs: list[Logprob]
    total: float


def _refuse_random_draws(sampling: Sampling) -> None:
    if sampling.temperature == 0 or sampling.top_k == 1:
        return
    for name in ("temperature", "top_k", "top_p", "min_p"):
        if getattr(sampling, name) != getattr(Sampling(), name):
            raise RequestError(f"{name} cannot be used with beam search, which draws nothing at random", name)


class _Search:
    """The beams of one prompt."""

    def __init__(self, job: Job, beams: Beams, choices: Sequence[Choice], keys: Iterator[int]) -> None:
        self._job = job
        self._sampling = job.sampling
        self._beams = beams
        self._choices = choices
        self._keys = keys
        self._prompt = choices[0].prompt
        root = _Beam(choices[0].chain.fork(), [], [], 0.0)
        self._ending_ids = root.chain.ending_ids
        if self._prompt.grammar and not self._ending_ids:
            raise RequestError("ignore_eos leaves beams with an output format no way to end", "ignore_eos")
        # Enough for `width` beams to go on although the best candidates end.
        has_text_stops = (
            job.stops.strings or job.stops.patterns or job.stops.criteria or job.stops.token_sequences
        )
        self._num_candidates = beams.width * (2 if has_text_stops else 1) + len(self._ending_ids)
        self._has_edits = bool(job.sequence(self._prompt, [], 0).logit_edits)
        self._admission: Admission | None = None
        self._first_token_at: float | None = None
        self._live = [root]
        self._ended: list[_Beam] = []  # best first
        self._scored: dict[int, tuple[_Beam, list[tuple[int, float]]]] = {}
        self.waiting = {next(keys): root}

    def request(self, beam: _Beam) -> SequenceRequest:
        prompt, sampling = self._prompt, self._sampling
        max_tokens = min(len(beam.token_ids) + 1, prompt.max_tokens)
        return self._job.sequence(
            prompt,
            beam.token_ids,
            max_tokens,
            temperature=0.0,
            min_tokens=min(sampling.min_tokens, max_tokens),
            logprobs=max(self._num_candidates, sampling.logprobs or 0),
            logprobs_after_rules=self._has_edits,
            prompt_logprobs=None if self._admission else sampling.prompt_logprobs,
        )

    def feed(self, output: Output) -> None:
        """Once nothing is `waiting` after this, the search is over."""
        beam = self.waiting[output.sequence]
        # Masks may leave one beam no token; that ends the request only if it leaves no other.
        has_others = len(self.waiting) > 1 or self._scored or self._ended
        if output.failure and not (output.failure.kind == "invalid" and has_others):
            raise ServingError.from_failure(output.failure)
        if output.admission:
            self._admission = self._admission or output.admission
            beam.chain.limit_to(output.admission.max_seq_len)
        if output.logprobs:
            self._first_token_at = self._first_token_at or time.time()
            self._scored[output.sequence] = beam, output.logprobs[0].top
        elif not (output.finished or output.failure):
            return
        del self.waiting[output.sequence]
        if not self.waiting and self._prompt.max_tokens:
            self._advance()

    def _advance(self) -> None:
        width = self._beams.width
        may_end = len(self._live[0].token_ids) >= self._sampling.min_tokens
        candidates = [
            (beam, token_id, value, top)
            for _, (beam, top) in sorted(self._scored.items())
            for token_id, value in top[: self._num_candidates]
            if value > -math.inf and (may_end or token_id not in self._ending_ids)
        ]
        candidates.sort(key=lambda each: each[0].total + each[2], reverse=True)
        self._live, self._scored = [], {}
        for rank, (parent, token_id, value, top) in enumerate(candidates):
            chain = parent.chain.fork()
            chain.feed(token_id)
            chain.take_text()
            chain.take_reasoning()
            if chain.ending and rank >= width:
                continue
            beam = _Beam(
                chain,
                [*parent.token_ids, token_id],
                [*parent.logprobs, Logprob(value, top[: self._sampling.logprobs or 0])],
                parent.total + value,
            )
            (self._ended if chain.ending else self._live).append(beam)
            if len(self._live) == width:
                break
        self._ended = self._best(self._ended)
        if not (self._live or self._ended):
            raise RequestError("No token is left that the request allows")
        if self._live and (
            len(self._ended) < width or self._score(self._live[0]) > self._score(self._ended[-1])
        ):
            self.waiting = {next(self._keys): beam for beam in self._live}
        else:
            self._live = []

    def _score(self, beam: _Beam) -> float:
        log_divisor = self._beams.length_penalty * math.log(len(beam.token_ids) or 1)
        return beam.total / math.exp(max(-_MAX_EXPONENT, min(log_divisor, _MAX_EXPONENT)))

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        return sorted(beams, key=self._score, reverse=True)[: self._beams.width]

    def answers(self, timeout_name: str | None = None) -> list[Delta]:
        """The best beams, whole. Where there are too few, padding follows."""
        best = self._best(self._ended + self._live)
        self.waiting = {}
        answers = []
        for choice, beam in zip(self._choices, best, strict=False):
            choice.first_token_at = self._first_token_at
            is_expired = timeout_name is not None and not beam.chain.ending
            answer = choice.feed(Output(0, beam.token_ids, not is_expired, beam.logprobs, self._admission))
            assert answer is not None, "a choice's first output always makes a delta"
            if not answer.finish:
                answer.extend(choice.expire(timeout_name))
            answers.append(answer)
        return answers + [choice.pad(timeout_name) for choice in self._choices[len(best) :]]


class BeamSearch:
    has_rounds = True

    def __init__(self, job: Job, beams: Beams, choices: Sequence[Choice], timeout: Timeout | None) -> None:
        _refuse_random_draws(job.sampling)
        keys = itertools.count()
        searches = [
            _Search(job, beams, choices[at : at + job.n], keys) for at in range(0, len(choices), job.n)
        ]
        self._search_of = {key: search for search in searches for key in search.waiting}
        self._timeout = timeout
        self.deadline_at = timeout.at if timeout else None

    def pending(self) -> dict[int, SequenceRequest]:
        return {key: search.request(search.waiting[key]) for key, search in self._search_of.items()}

    def feed(self, output: Output) -> list[Delta]:
        search = self._search_of[output.sequence]
        search.feed(output)
        if output.sequence not in search.waiting:
            del self._search_of[output.sequence]
        self._search_of.update(dict.fromkeys(search.waiting, search))
        return [] if search.waiting else search.answers()

    def restore(self, index: int, delivered: Progress) -> None:
        """Beams go out only whole, and the search gives the same ones again."""

    def wants(self, sequence: int) -> bool:
        return sequence in self._search_of

    def expire(self, is_aborted: bool = False) -> list[Delta]:
        searches, self._search_of = dict.fromkeys(self._search_of.values()), {}
        name = ABORTED if is_aborted else self._timeout.name if self._timeout else "deadline"
        return [answer for search in searches for answer in search.answers(name)]
