"""Rules that shift logits. However extreme the request's numbers, the logits stay finite."""

from array import array
from collections.abc import Iterable

import numpy as np
import torch

from stopline.deployments.engine.logits.rule import as_index


def _store(logits: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> None:
    limit = torch.finfo(logits.dtype).max / 2  # so that the difference of any two is finite as well
    logits[index] = values.clamp_(-limit, limit).to(logits.dtype)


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
        self._biases = torch.from_numpy(np.fromiter(biases.values(), np.float64))

    def apply(self, logits: torch.Tensor) -> None:
        index = as_index(self._token_ids, logits)
        _store(logits, index, logits[index] + self._biases.to(logits.device))

    def advance(self, token_id: int) -> None:
        pass


class RepetitionPenalty:
    """Scales the logit of every token in the prompt or the answer, as transformers does."""

    def __init__(self, penalty: float, prompt_ids: list[int]) -> None:
        self._penalty = penalty
        self._seen = _Tally(prompt_ids)

    def apply(self, logits: torch.Tensor) -> None:
        index = as_index(self._seen.token_ids, logits)
        values = logits[index].double()
        _store(logits, index, torch.where(values > 0, values / self._penalty, values * self._penalty))

    def advance(self, token_id: int) -> None:
        self._seen.add(token_id)


class CountPenalty:
    """OpenAI's presence and frequency penalties, which count the answer alone."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency
        self._seen = _Tally()

    def apply(self, logits: torch.Tensor) -> None:
        index = as_index(self._seen.token_ids, logits)
        counts = torch.from_numpy(np.array(self._seen.counts)).to(logits.device)
        _store(logits, index, logits[index] - (counts * self._frequency + self._presence))

    def advance(self, token_id: int) -> None:
        self._seen.add(token_id)
