"""Turns a request into the rules that edit its logits."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher, LLTokenizer

from stopline.deployments.engine.logits.bad_words import BadWords, WordList
from stopline.deployments.engine.logits.bans import AllowedTokens, BadTokenSequences, MinTokens
from stopline.deployments.engine.logits.edits import Constraint, Edits, Rule
from stopline.deployments.engine.logits.grammar import Grammar, compile_grammar, make_tokenizer
from stopline.deployments.engine.logits.penalties import CountPenalty, LogitBias, RepetitionPenalty
from stopline.deployments.engine.logits.pieces import PieceIndex
from stopline.deployments.engine.logits.reasoning import MarkerTokens, ReasoningGate
from stopline.deployments.messages import Failure, SequenceRequest
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.dialect import Markers
from stopline.deployments.messages.errors import RequestError, StartupError
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary, load_vocabulary

if TYPE_CHECKING:
    import torch

_VALID_UTF8 = LLMatcher.grammar_from_regex("(?s:.*)")
_NUM_GRAMMARS = 256
_NUM_CACHED = 32  # biases and word lists: choices, beams and repeated requests share them

ALL_MASKED = Failure(
    "invalid",
    "No token is left that allowed_token_ids, bad_words, min_tokens and the output format all allow.",
)
NOT_FINITE = Failure("internal", "The model's logits are not finite. Its dtype may be too narrow for it.")


class Rules:
    """All the rules of one sequence. A `RequestError` from one of them fails it alone."""

    def __init__(self, rules: Sequence[Rule], is_complete: Callable[[], bool], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._rules = rules
        self._is_complete = is_complete

    @property
    def is_complete(self) -> bool:
        """The grammar is done and the request has no ending id to say so: the sequence must finish here."""
        return self._is_complete()

    def describe(self) -> Edits:
        """What is to be done to the next token's logits."""
        edits = Edits(self._vocab_size)
        for rule in self._rules:
            rule.apply(edits)
        return edits

    def apply(self, logits: "torch.Tensor") -> None:
        """Edits the next token's logits, `[vocab_size]`, in place."""
        self.describe().apply(logits)

    def advance(self, token_id: int) -> None:
        for rule in self._rules:
            rule.advance(token_id)


def no_token_failure(logits: "torch.Tensor") -> Failure:
    """Why `draw` found no token in this row."""
    return ALL_MASKED if logits.isneginf().all() else NOT_FINITE


def _needs_gate(request: SequenceRequest) -> bool:
    reasoning, sampling = request.reasoning, request.sampling
    return reasoning is not None and (
        reasoning.max_tokens is not None
        or request.grammar is not None
        or bool(sampling.bad_words or sampling.bad_token_sequences)
    )


class _Same:
    """A cache key that is equal only for the very same object, as a request's choices hold."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class RuleFactory:
    """Thread-safe. Tenants share no grammar or word list, since a hit shows in the time taken."""

    def __init__(self, model: ModelConfig, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._model = model
        self._tables_lock = threading.Lock()
        self._grammars: OrderedDict[tuple[str, ...], LLMatcher] = OrderedDict()  # least recently used first
        self._grammars_lock = threading.Lock()
        self._bias = lru_cache(_NUM_CACHED)(self._bias_afresh)
        self._allow = lru_cache(_NUM_CACHED)(self._allow_afresh)
        self._find_markers = lru_cache(_NUM_CACHED)(self._find_markers_afresh)
        self._list_words = lru_cache(_NUM_CACHED)(self._list_words_afresh)
        if Path(model.tokenizer or model.model).expanduser().is_dir():  # it may change under a running group
            with contextlib.suppress(StartupError):  # which recurs for the requests that need a vocabulary
                _ = self.vocabulary

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return load_vocabulary(self._model, with_encoder=True)

    @cached_property
    def _index(self) -> PieceIndex:
        return PieceIndex(self.vocabulary.pieces[: self._vocab_size])

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return make_tokenizer(self.vocabulary, self._vocab_size)

    def prepare(self) -> None:
        """Makes the tables now. Otherwise the first grammar does, and stops other threads meanwhile."""
        with self._tables_lock:
            _ = self._tokenizer, self._index

    def is_slow(self, request: SequenceRequest) -> bool:
        """Whether `build` should be kept off the thread that steps the engine."""
        is_compiled = (request.queue_key.tenant, request.grammar, request.grammar_prefix) in self._grammars
        if request.grammar is not None and (request.output_ids or not is_compiled):
            return True
        return bool(request.sampling.bad_words) or _needs_gate(request)

    def build(self, request: SequenceRequest) -> Rules | None:
        """The request's rules, advanced over its `output_ids`, or None if it has none."""
        self._check_ids(request)
        sampling, ending_ids, tenant = request.sampling, request.ending_ids, request.queue_key.tenant

        rules: list[Rule] = []
        if sampling.logit_bias:
            rules.append(self._bias(_Same(sampling.logit_bias)))
        if sampling.repetition_penalty != 1:
            rules.append(RepetitionPenalty(sampling.repetition_penalty, request.prompt_ids))
        if sampling.presence_penalty or sampling.frequency_penalty:
            rules.append(CountPenalty(sampling.presence_penalty, sampling.frequency_penalty))
        if sampling.allowed_token_ids:
            rules.append(self._allow(_Same(sampling.allowed_token_ids)))

        constraints: list[Constraint] = []
        if sampling.bad_token_sequences:
            constraints.append(BadTokenSequences(sampling.bad_token_sequences))
        if sampling.bad_words:
            words = self._list_words(tenant, sampling.bad_words, ending_ids, request.skip_special_tokens)
            constraints.append(BadWords(words, request.strips_leading_space))
        if any("\ufffd" in word for word in sampling.bad_words):  # which is also what invalid bytes become
            constraints.append(Grammar(self._compile(tenant, _VALID_UTF8), self._vocab_size, ending_ids))
        grammar = None
        if request.grammar is not None:
            grammar = Grammar(
                self._compile(tenant, request.grammar, request.grammar_prefix), self._vocab_size, ending_ids
            )
            constraints.append(grammar)

        gate = self._make_gate(request, constraints, grammar)
        rules += [gate] if gate else constraints
        minimum = None
        if (ending_ids or grammar) and sampling.min_tokens > len(request.output_ids):
            rules.append(minimum := MinTokens(sampling.min_tokens, ending_ids))
        if not rules:
            return None

        def is_complete() -> bool:
            if grammar is None or ending_ids or (minimum and not minimum.is_met):
                return False
            return grammar.is_exhausted and (gate is None or gate.is_answering)

        built = Rules(rules, is_complete, self._vocab_size)
        for token_id in request.output_ids:
            built.advance(token_id)
        return built

    def _check_ids(self, request: SequenceRequest) -> None:
        sampling = request.sampling
        for field, token_ids in (
            ("prompt", request.prompt_ids),
            ("prompt", request.output_ids),
            ("stop_token_ids", request.ending_ids),
            *(("bad_words", sequence) for sequence in sampling.bad_token_sequences),
        ):
            self._check_range(field, token_ids)

    def _check_range(self, field: str, token_ids: Collection[int]) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._vocab_size:
            raise RequestError(f"Token ids in {field} must be from 0 to {self._vocab_size - 1}.", field)

    def _bias_afresh(self, biases: _Same) -> LogitBias:
        self._check_range("logit_bias", biases.value)
        return LogitBias(biases.value)

    def _make_gate(
        self, request: SequenceRequest, constraints: list[Constraint], grammar: Grammar | None
    ) -> ReasoningGate | None:
        if request.reasoning is None or not _needs_gate(request):
            return None
        return ReasoningGate(request, self._find_markers(request.reasoning.markers), constraints, grammar)

    def _find_markers_afresh(self, markers: Markers) -> MarkerTokens:
        with self._tables_lock:
            vocabulary, index = self.vocabulary, self._index
        return MarkerTokens(markers, vocabulary, index, self._vocab_size)

    def _allow_afresh(self, token_ids: _Same) -> AllowedTokens:
        self._check_range("allowed_token_ids", token_ids.value)
        return AllowedTokens(token_ids.value, self._vocab_size)

    def _compile(self, tenant: str, grammar: str, prefix: str = "") -> LLMatcher:
        key = (tenant, grammar, prefix)
        if (compiled := self._grammars.get(key)) is None:
            with self._tables_lock:
                tokenizer = self._tokenizer
            compiled = compile_grammar(tokenizer, grammar, prefix)
        with self._grammars_lock:
            self._grammars[key] = compiled
            self._grammars.move_to_end(key)
            if len(self._grammars) > _NUM_GRAMMARS:
                self._grammars.popitem(last=False)
        return compiled

    def _list_words_afresh(
        self, tenant: str, words: tuple[str, ...], ending_ids: tuple[int, ...], skip_special_tokens: bool
    ) -> WordList:
        with self._tables_lock:
            vocabulary, index = self.vocabulary, self._index
        return WordList(words, vocabulary, index, ending_ids, skip_special_tokens)
