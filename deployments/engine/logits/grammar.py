"""Structured output: only the tokens that an llguidance grammar allows."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from stopline.deployments.engine.logits.edits import Edits, pack_bits
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary

_MAX_FORCED_TOKENS, _MAX_FORCED_BYTES = 16, 512
_ANCHOR = "\x02"  # merges with nothing, and takes the space that some tokenizers put before a text


class _TokenTable:
    """A vocabulary in the shape that llguidance asks of a tokenizer.

    Its end token is an extra one past the model's, because every request has its own ending ids.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.tokens = [*map(vocabulary.piece, range(vocab_size)), b"<end of grammar>"]
        self.eos_token_id = vocab_size
        self.special_token_ids = [*vocabulary.special_ids, vocab_size]
        # Where two tokens spell the same, the later is the ordinary one and the earlier a byte fallback.
        self._ids = {
            piece: token_id
            for token_id, piece in enumerate(self.tokens[:vocab_size])
            if token_id not in vocabulary.special_ids
        }
        self._vocabulary = vocabulary
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Splits text that the grammar forces as the model would, since it may use no other tokens for it.

        llguidance asks again at every step and allows only the first token, so a long text's end is left off.
        """
        text = text[:_MAX_FORCED_BYTES]
        longest = self._split_greedily(text)
        if longest and not self._is_beyond_encoder(self.tokens[longest[0]]):
            return self._encode(text)[:_MAX_FORCED_TOKENS] or longest
        return longest

    def _is_beyond_encoder(self, piece: bytes) -> bool:
        """A tokenizer without merges spells its own words letter by letter, which its model does not."""
        return len(self._encode(piece)) >= len(piece.decode(errors="ignore")) > 1

    def _encode(self, text: bytes) -> list[int]:
        """Empty unless the tokenizer spells these bytes in ordinary tokens."""
        vocabulary = self._vocabulary
        characters = text.decode(errors="ignore")
        if vocabulary.encode is None or not text.startswith(whole := characters.encode()):
            return []
        token_ids = vocabulary.encode(_ANCHOR + characters)
        pieces = list(map(vocabulary.piece, token_ids))
        start = next((i + 1 for i, piece in enumerate(pieces) if piece.endswith(_ANCHOR.encode())), 0)
        is_ordinary = (
            vocabulary.special_ids.isdisjoint(token_ids) and max(token_ids, default=0) < self.eos_token_id
        )
        if not is_ordinary or b"".join(pieces[start:]) != whole:
            return []
        return token_ids[start:] + self._split_greedily(text[len(whole) :])

    def _split_greedily(self, text: bytes) -> list[int]:
        token_ids: list[int] = []
        start = 0
        while start < len(text) and len(token_ids) < _MAX_FORCED_TOKENS:
            piece = text[start : start + self._longest]
            while len(piece) > 1 and piece not in self._ids:
                piece = piece[:-1]
            if piece in self._ids:
                token_ids.append(self._ids[piece])
            start += len(piece)
        return token_ids


def make_tokenizer(vocabulary: Vocabulary, vocab_size: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_TokenTable(vocabulary, vocab_size)))


def compile_grammar(tokenizer: LLTokenizer, grammar: str, prefix: str = "") -> LLMatcher:
    """A matcher that has already read `prefix`."""
    # The default row size refuses a few hundred optional properties. Other limits still bound a step's time.
    limits = LLParserLimits(max_items_in_row=20_000)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    if prefix:
        matcher.consume_tokens(tokenizer.greedy_tokenize(prefix))
    if not matcher.is_stopped():
        matcher.compute_bitmask()  # the first mask is the slowest, and copies keep what it learns
    _check(matcher)
    return matcher


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:300]  # the rest is the parser's state
        raise RequestError(f"The output format cannot be followed: {reason}", "response_format")


class Grammar:
    """Any ending id may end the answer where the grammar could end."""

    def __init__(self, compiled: LLMatcher, vocab_size: int, ending_ids: Sequence[int]) -> None:
        self._compiled = compiled  # shared, so never advanced
        self._vocab_size = vocab_size
        self._ending_bits = pack_bits(ending_ids, vocab_size)
        self.restart()

    @property
    def is_exhausted(self) -> bool:
        """The text is valid, and nothing may follow it."""
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    @property
    def has_failed(self) -> bool:
        """It has been given a token that it did not allow."""
        return self._matcher.is_error()

    def apply(self, edits: Edits) -> None:
        allowed = np.zeros_like(self._ending_bits)
        if not self._matcher.is_stopped():
            allowed |= np.frombuffer(self._matcher.compute_bitmask(), np.uint8, len(allowed))
            allowed[-1] &= 0xFF >> -self._vocab_size % 8  # llguidance's own end token
        _check(self._matcher)
        edits.allow_bits(allowed | self._ending_bits if self._matcher.is_accepting() else allowed)

    def advance(self, token_id: int) -> None:
        # An error stays in the matcher for `apply` to raise. One caused by an ending id is never seen.
        self._matcher.consume_token(token_id)

    def restart(self) -> None:
        self._matcher = self._compiled.deep_copy()
