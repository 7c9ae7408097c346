"""Rules that shift logits."""

from array import array
from collections.abc import Iterable

import numpy as np

from stopline.deployments.engine.logits.edits import Edits


class _Tally:
    """How often each token has come, in arrays that a step can copy whole."""

    def __init__(self, uncounted: Iterable[int] = ()) -> None:
        self.token_ids = array("q", set(uncounted))
        self.counts = array("d", bytes(8 * len(self.token_ids)))
        self._slots = {token_id: slot for slot, token_id in enumerate(self.token_ids)}

    def add(self, token_id: int) -> None:
        slot = self._slots.setdefault(token_id, len(self._slots))
        if slot == len(self.token_ids):
            self.token_ids.append(token_id)
            self.counts.append(0)
        self.counts[slot] += 1


class LogitBias:
    def __init__(self, biases: dict[int, float]) -> None:
        self._token_ids = np.fromiter(biases.keys(), np.int64)
        self._biases = np.fromiter(biases.values(), np.float64)

    def apply(self, edits: Edits) -> None:
        edits.shift(self._token_ids, self._biases)

    def advance(self, token_id: int) -> None:
        pass


class RepetitionPenalty:
    """Scales the logit of every token in the prompt or the answer, as transformers does."""

    def __init__(self, penalty: float, prompt_ids: list[int]) -> None:
        self._penalty = penalty
        self._seen = _Tally(prompt_ids)

    def apply(self, edits: Edits) -> None:
        edits.penalize(self._seen.token_ids, self._penalty)

    def advance(self, token_id: int) -> None:
        self._seen.add(token_id)


class CountPenalty:
    """OpenAI's presence and frequency penalties, which count the answer alone."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency
        self._seen = _Tally()

    def apply(self, edits: Edits) -> None:
        with np.errstate(over="ignore"):
            penalties = np.array(self._seen.counts) * self._frequency + self._presence
        edits.shift(self._seen.token_ids, -penalties)

    def advance(self, token_id: int) -> None:
        self._seen.add(token_id)
