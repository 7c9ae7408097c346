"""Bans every token that would complete a bad word, however the word is split into tokens.

Words are matched as UTF-8 bytes, which finds the same matches as text does and lets a token end in the
middle of a character. A token completes a word if it contains it, which is known in advance, or if it
starts with the rest of a word that the answer has begun.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

import numpy as np

from stopline.deployments.engine.logits.edits import Edits
from stopline.deployments.engine.logits.pieces import PieceIndex
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary


class WordList:
    """What a list of bad words means for one vocabulary. Sequences with the same list share it."""

    def __init__(
        self,
        words: Iterable[str],
        vocabulary: Vocabulary,
        index: PieceIndex,
        ending_ids: Sequence[int],
        skip_special_tokens: bool,
    ) -> None:
        self._words = sorted({word.encode() for word in words if word})
        self._vocabulary = vocabulary
        self._hidden_ids = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._adds_text = np.ones(max(len(vocabulary.pieces), max(ending_ids, default=0) + 1), bool)
        self._adds_text[[*self._hidden_ids, *ending_ids]] = False
        self._find_completing = lru_cache(maxsize=4096)(partial(index.completing, words=self._words))

        is_banned = np.zeros_like(self._adds_text)
        is_banned_when_stripped = np.zeros_like(self._adds_text)
        for word in self._words:
            token_ids = index.containing(word)
            is_banned[token_ids] = True
            if word[:1].isspace():
                token_ids = [each for each in token_ids if word in vocabulary.piece(each).lstrip()]
            is_banned_when_stripped[token_ids] = True
        is_banned &= self._adds_text
        # Spelling a special token can only mean that token, even if it would be hidden or end the answer.
        spellings = set(self._words)
        is_banned[[each for each in vocabulary.special_ids if vocabulary.piece(each) in spellings]] = True
        self.always_banned_ids = np.flatnonzero(is_banned)
        self.banned_ids_when_stripped = np.flatnonzero(is_banned & is_banned_when_stripped)

    def visible_piece(self, token_id: int) -> bytes:
        return b"" if token_id in self._hidden_ids else self._vocabulary.piece(token_id)

    def begins_word(self, text: bytes) -> bool:
        place = bisect_left(self._words, text)
        return place < len(self._words) and self._words[place].startswith(text)

    def completing_ids(self, beginnings: Iterable[bytes]) -> np.ndarray:
        groups = [group for beginning in beginnings for group in self._find_completing(beginning)]
        token_ids = np.concatenate(groups) if groups else np.empty(0, np.int64)
        return token_ids[self._adds_text[token_ids]]


class BadWords:
    _tail: bytes
    _is_stripping: bool

    def __init__(self, words: WordList, strips_leading_space: bool) -> None:
        self._words = words
        self._strips_leading_space = strips_leading_space
        self.restart()

    def apply(self, edits: Edits) -> None:
        if self._is_stripping:
            edits.ban(self._words.banned_ids_when_stripped)
            return
        edits.ban(self._words.always_banned_ids)
        suffixes = (self._tail[start:] for start in range(len(self._tail)))
        edits.ban(self._words.completing_ids(filter(self._words.begins_word, suffixes)))

    def advance(self, token_id: int) -> None:
        tail = self._tail + self._words.visible_piece(token_id)
        if self._is_stripping:
            tail = tail.lstrip()
            self._is_stripping = not tail
        while tail and not self._words.begins_word(tail):
            tail = tail[1:]
        self._tail = tail

    def restart(self) -> None:
        self._tail = b""  # the end of the answer; no word has begun before it
        self._is_stripping = self._strips_leading_space
