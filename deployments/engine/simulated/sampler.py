"""Draws one sequence's tokens from the `WordModel`, under the rules that every backend applies.

All its state follows from the request and the tokens so far, so a resumed answer goes on exactly.
"""

import bisect
import itertools
import random
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from stopline.deployments.engine.logits.edits import Edits
from stopline.deployments.engine.logits.rules import ALL_MASKED, Rules
from stopline.deployments.engine.simulated.words import RANKED_LOGITS, WordModel, extend, mix
from stopline.deployments.messages import Logprob, SequenceRequest
from stopline.deployments.messages.errors import RequestError, ServingError

_OWN_LENGTHS = range(40, 120)  # an answer without a limit ends with the sentence that reaches one of these
_MAX_GRAMMAR_TOKENS = 2048
_CLOSERS = (b'"', b"}", b"]", b",")  # what leads out of a JSON value, in order of preference
_LOGIT_SPAN = 20  # a token that is further below the likeliest is never drawn
_SURE_LOGIT, _SPARE_LOGIT = 40, -25  # above every candidate; between them and all other tokens
_MIN_TEMPERATURE = 1e-5

_Shape = tuple[float, int, float, float]  # temperature, top_k, top_p and min_p


def refusal(field: str, cause: str) -> RequestError:
    return RequestError(f"{field} is not available here: this server's engine is simulated; {cause}", field)


class WordSampler:
    """A `StandInModel`. `rules` must have been advanced over the request's `output_ids` already."""

    def __init__(
        self, model: WordModel, request: SequenceRequest, rules: Rules | None, is_open_ended: bool
    ) -> None:
        """Unless `is_open_ended`, the answer runs to its `max_tokens`."""
        sampling, reasoning = request.sampling, request.reasoning
        self._model, self._request, self._rules = model, request, rules
        self._shape: _Shape = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self._seed = random.getrandbits(64) if sampling.seed is None else mix(sampling.seed)
        self._context, self._last_id = extend(0, request.prompt_ids), request.prompt_ids[-1]
        self._position = 0
        self._prompt_scores = self._score_prompt()
        eos_ids = model.special_ids.intersection(request.ending_ids) if is_open_ended else frozenset()
        self._eos_id = min(eos_ids, default=None)
        self._own_length = _OWN_LENGTHS[self._context % len(_OWN_LENGTHS)]
        self._closing_ids = reasoning.closing_ids if reasoning and reasoning.is_open else ()
        self._num_closed = 0
        for token_id in request.output_ids:
            self._advance(token_id)

    @property
    def is_complete(self) -> bool:
        return self._rules is not None and self._rules.is_complete

    def score_prompt(self, count: int) -> list[Logprob]:
        return list(itertools.islice(self._prompt_scores, count))

    def draw(self) -> tuple[int, Logprob | None]:
        candidates = self._model.rank(self._context, self._last_id)
        chance = mix(self._seed + self._position) / 2**64
        token_id = candidates[_pick(_accumulate_ranked(self._shape), chance)]
        if (due_id := self._find_due()) is not None:
            token_id = due_id
            candidates = list(dict.fromkeys([due_id, *candidates]))[: len(candidates)]
        if self._rules is not None:
            edits = self._rules.describe()
            if edits.changes or edits.forbids(token_id) or self._request.grammar is not None:
                token_id = self._draw_edited(candidates, due_id, edits, chance)
            self._rules.advance(token_id)
        self._advance(token_id)
        num_top = self._request.sampling.logprobs
        return token_id, None if num_top is None else self._model.score(candidates, token_id, num_top)

    def _find_due(self) -> int | None:
        """What follows a sentence: the end of the reasoning that the prompt opened, or of the answer."""
        is_after_sentence = self._model.full_stop in (None, self._last_id) and self._position > 0
        if self._num_closed < len(self._closing_ids):
            return self._closing_ids[self._num_closed] if self._num_closed or is_after_sentence else None
        return self._eos_id if is_after_sentence and self._position >= self._own_length else None

    def _advance(self, token_id: int) -> None:
        self._context, self._last_id = extend(self._context, [token_id]), token_id
        self._position += 1
        if self._num_closed < len(self._closing_ids):
            self._num_closed = self._num_closed + 1 if token_id == self._closing_ids[self._num_closed] else 0

    def _draw_edited(self, candidates: list[int], due_id: int | None, edits: Edits, chance: float) -> int:
        logits = self._model.make_logits(candidates)
        if self._request.grammar is not None:
            self._favour_closing(logits)
        if due_id is not None:
            logits[due_id] = _SURE_LOGIT
        _apply(edits, logits)
        if (best := logits.max()) == -np.inf:
            raise ServingError.from_failure(ALL_MASKED)
        token_ids = np.flatnonzero(logits >= best - _LOGIT_SPAN)
        token_ids = np.roll(token_ids, self._context % len(token_ids))  # or one of equals would always win
        token_ids = token_ids[np.argsort(-logits[token_ids], kind="stable")]
        return int(token_ids[_pick(_accumulate(logits[token_ids], self._shape), chance)])

    def _favour_closing(self, logits: np.ndarray) -> None:
        """Closes what the grammar has open: after a sentence, and wherever no word may come."""
        request, ids = self._request, self._model.ids
        if self._eos_id is not None and self._position >= _MAX_GRAMMAR_TOKENS:
            raise refusal("response_format", "it found no way to end this format or tool call")
        if self._num_closed < len(self._closing_ids):
            return
        lowest = _SURE_LOGIT if self._last_id == self._model.full_stop else _SPARE_LOGIT
        closers = [ids[piece] for piece in _CLOSERS if piece in ids]
        logits[closers] = lowest + 4 * np.arange(len(closers))[::-1]
        logits[list(self._model.special_ids.intersection(request.ending_ids))] = lowest + 4 * len(closers)
        if request.reasoning and (opener := ids.get(request.reasoning.markers.reasoning_open.encode())):
            logits[opener] = logits.min() - _LOGIT_SPAN - 1

    def _score_prompt(self) -> Iterator[Logprob]:
        context, num_top = 0, self._request.sampling.prompt_logprobs or 0
        for last_id, token_id in itertools.pairwise(self._request.prompt_ids):
            context = extend(context, [last_id])
            yield self._model.score(self._model.rank(context, last_id), token_id, num_top)


def _apply(edits: Edits, logits: np.ndarray) -> None:
    """`Edits.apply`, without torch."""
    limit = np.finfo(logits.dtype).max / 2
    for token_ids, penalty, shifts in edits.changes:
        values = logits[token_ids].astype(float)
        with np.errstate(over="ignore"):
            values = np.where(values > 0, values / penalty, values * penalty).clip(-limit, limit)
        logits[token_ids] = (values if shifts is None else values + shifts).clip(-limit, limit)
    for token_ids in edits.banned:
        logits[token_ids] = -np.inf
    if edits.allowed is not None:
        logits[np.unpackbits(edits.allowed, count=len(logits), bitorder="little") == 0] = -np.inf


def _accumulate(logits: np.ndarray, shape: _Shape) -> list[float]:
    """The running total of the weights of the tokens that may be drawn. `logits` must be descending."""
    temperature, top_k, top_p, min_p = shape
    if temperature < _MIN_TEMPERATURE:
        return [1.0]
    weights = np.exp((logits[: top_k or None].astype(float) - logits[0]) / temperature)
    totals = np.cumsum(weights[weights >= min_p])
    return list(totals[: np.searchsorted(totals, top_p * totals[-1]) + 1].tolist())


@lru_cache(256)
def _accumulate_ranked(shape: _Shape) -> list[float]:
    return _accumulate(RANKED_LOGITS, shape)


def _pick(totals: list[float], chance: float) -> int:
    return bisect.bisect_left(totals, chance * totals[-1])
