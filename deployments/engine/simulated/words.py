"""A language model with no weights: a checksum of the tokens so far ranks a few common words."""

import re
import zlib
from array import array
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from stopline.deployments.messages import Logprob
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary

NUM_CANDIDATES = 20
RANKED_LOGITS = np.arange(NUM_CANDIDATES, 0, -1, dtype=np.float32)
# Other tokens come only where rules leave no candidate. Blank ones come last, or JSON would never go on.
_VISIBLE_LOGIT, _BLANK_LOGIT = -35.0, -58.0
_LOG_TOTAL = float(np.log(np.exp(RANKED_LOGITS.astype(float)).sum()))
_MEAN_SENTENCE = 8  # words

_WORDS = """
the a this that some every one two many more and but or with from over under near into after before then now
old new small large long short green blue red white cold warm quiet bright slow early good little open clear
river road house garden window door water light stone tree field city book table morning night wind rain
ship bird horse people child friend story music winter summer runs finds makes takes sees keeps turns holds
follows
"""
_WORD, _VISIBLE = re.compile(rb" [A-Za-z]+"), re.compile(rb" ?[!-~]+")


def mix(value: int) -> int:
    """SplitMix64's step: 64 bits that look unrelated to those of the next value."""
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def extend(context: int, token_ids: Iterable[int]) -> int:
    """The context after these tokens, which is the same however they are split. An empty one is 0."""
    return zlib.crc32(array("i", token_ids), context)


class WordModel:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.special_ids = vocabulary.special_ids
        self._vocab_size = vocab_size
        pieces = enumerate(vocabulary.pieces[:vocab_size])
        # Where two tokens spell the same, the later is the ordinary one and the earlier a byte fallback.
        self.ids = {piece: token_id for token_id, piece in pieces if token_id not in self.special_ids}
        self.full_stop = self.ids.get(b".")
        words = self._find_words()
        self._num_words = len(words)
        self._words = words + words[:NUM_CANDIDATES]  # so that a slice can go round the end

    def rank(self, context: int, last_id: int) -> list[int]:
        """The candidates for the next token, whose logits are `RANKED_LOGITS`."""
        rest, start = divmod(mix(context), self._num_words)
        candidates = self._words[start : start + NUM_CANDIDATES]
        if rest % _MEAN_SENTENCE == 0 and self.full_stop not in (None, last_id):
            candidates[0] = self.ids[b"."]
        return candidates

    def make_logits(self, candidates: list[int]) -> np.ndarray:
        logits = self._other_logits.copy()
        logits[candidates] = RANKED_LOGITS
        return logits

    def score(self, candidates: list[int], token_id: int, num_top: int) -> Logprob:
        logprobs = [logit - _LOG_TOTAL for logit in RANKED_LOGITS.tolist()]
        top = list(zip(candidates[:num_top], logprobs, strict=False))
        if token_id not in candidates:
            return Logprob(float(self._other_logits[token_id]) - _LOG_TOTAL, top, NUM_CANDIDATES + 1)
        place = candidates.index(token_id)
        return Logprob(logprobs[place], top, place + 1)

    @cached_property
    def _other_logits(self) -> np.ndarray:
        logits = np.full(self._vocab_size, _BLANK_LOGIT, np.float32)
        logits[[each for piece, each in self.ids.items() if _VISIBLE.fullmatch(piece)]] = _VISIBLE_LOGIT
        return logits

    def _find_words(self) -> list[int]:
        """Those of ours that are one token each. A vocabulary with too few gives its own, or else letters."""
        pieces = [piece for word in _WORDS.split() if (piece := f" {word}".encode()) in self.ids]
        for pattern in (_WORD, _VISIBLE):
            if len(pieces) < NUM_CANDIDATES:
                found = (piece for piece in self.ids if pattern.fullmatch(piece) and piece != b".")
                pieces = list(dict.fromkeys([*pieces, *found]))[: 5 * NUM_CANDIDATES]
        if len(pieces) < NUM_CANDIDATES:
            raise StartupError(f"engine=simulated needs a tokenizer with {NUM_CANDIDATES} words or letters")
        return sorted((self.ids[piece] for piece in pieces), key=mix)
