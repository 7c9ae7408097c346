"""Prompt lookup: guesses that an answer which has begun to repeat earlier text will go on repeating it."""

from itertools import cycle, islice
from weakref import WeakKeyDictionary

from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.work import Extend, Work

_MATCH_LENGTHS = (2, 3, 4, 8, 16)


class PromptLookup:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        # Each sequence as a string of one character per token, which `str.rfind` searches at C speed.
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def draft(self, batch: list[Work], extend: Extend) -> None:
        for work in batch:
            extend(work, self.guess(work.sequence))

    def record(self, batch: list[Work]) -> None:
        """It has nothing to learn."""

    def guess(self, sequence: Sequence) -> list[int]:
        """What followed the longest earlier match of the sequence's end.

        A wrong guess wastes compute and short matches are often chance, so no guess outruns its match.
        """
        token_ids = sequence.token_ids
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, token_ids[len(text) :]))
        source, size = 0, 0
        for length in _MATCH_LENGTHS:
            start = text.rfind(text[-length:], 0, len(text) - 1)
            if start < 0:
                break
            source, size = start + length, min(length, self._max_tokens)
        # A match that runs into the present is a loop.
        return list(islice(cycle(token_ids[source : source + size]), size))
