"""Rules that ban tokens by their ids."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from stopline.deployments.engine.logits.edits import Edits, pack_bits


class MinTokens:
    def __init__(self, min_tokens: int, ending_ids: Sequence[int]) -> None:
        self._num_left = min_tokens
        self._ending_ids = ending_ids

    @property
    def is_met(self) -> bool:
        return self._num_left <= 0

    def apply(self, edits: Edits) -> None:
        if not self.is_met:
            edits.ban(self._ending_ids)

    def advance(self, token_id: int) -> None:
        self._num_left -= 1


class AllowedTokens:
    """Has no state, so sequences can share it."""

    def __init__(self, token_ids: Sequence[int], vocab_size: int) -> None:
        self._bits = pack_bits(token_ids, vocab_size)

    def apply(self, edits: Edits) -> None:
        edits.allow_bits(self._bits)

    def advance(self, token_id: int) -> None:
        pass


class BadTokenSequences:
    """Bans a sequence's last id whenever the answer ends with the rest of it."""

    def __init__(self, sequences: Iterable[tuple[int, ...]]) -> None:
        self._answer: list[int] = []
        self._always: list[int] = []
        self._by_last_but_one: dict[int, list[tuple[list[int], int]]] = defaultdict(list)
        for *start, last in filter(None, sequences):
            if start:
                self._by_last_but_one[start[-1]].append((start, last))
            else:
                self._always.append(last)

    def apply(self, edits: Edits) -> None:
        answer = self._answer
        begun = self._by_last_but_one.get(answer[-1], []) if answer else []
        edits.ban(self._always + [last for start, last in begun if answer[-len(start) :] == start])

    def advance(self, token_id: int) -> None:
        self._answer.append(token_id)

    def restart(self) -> None:
        self._answer.clear()
