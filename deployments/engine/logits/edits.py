"""What the rules want done to one row of logits, as plain arrays.

So a whole batch's edits can be sent to a GPU in one copy, or one row's be applied on the spot.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    import torch

TokenIds = Sequence[int] | np.ndarray


class Change(NamedTuple):
    """Divides these tokens' positive logits by `penalty` and multiplies their others, then adds `shifts`."""

    token_ids: np.ndarray  # each at most once
    penalty: float
    shifts: np.ndarray | None


class Edits:
    """Changes are made in order, and leave the logits finite. Masks come last, so no change undoes one."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.changes: list[Change] = []
        self.banned: list[np.ndarray] = []
        self.allowed: np.ndarray | None = None  # bit `i % 8` of byte `i // 8` is token `i`

    def shift(self, token_ids: TokenIds, shifts: np.ndarray) -> None:
        if len(token_ids):
            self.changes.append(Change(np.array(token_ids, np.int64), 1.0, shifts))

    def penalize(self, token_ids: TokenIds, penalty: float) -> None:
        if len(token_ids):
            self.changes.append(Change(np.array(token_ids, np.int64), penalty, None))

    def ban(self, token_ids: TokenIds) -> None:
        if len(token_ids):
            self.banned.append(np.asarray(token_ids, np.int64))

    def allow_only(self, token_ids: TokenIds) -> None:
        self.allow_bits(pack_bits(token_ids, self.vocab_size))

    def allow_bits(self, bits: np.ndarray) -> None:
        """Like `allow_only`, for a result of `pack_bits`, which is left as it is."""
        self.allowed = bits if self.allowed is None else self.allowed & bits

    @contextmanager
    def exempting(self, token_ids: TokenIds) -> Iterator[None]:
        """Masks that are added meanwhile spare these tokens."""
        banned, allowed = self.banned, self.allowed
        self.banned, self.allowed = [], None
        yield
        if len(token_ids):
            self.banned = [each[~np.isin(each, token_ids)] for each in self.banned]
            if self.allowed is not None:
                self.allowed = self.allowed | pack_bits(token_ids, self.vocab_size)
        self.banned += banned
        if allowed is not None:
            self.allow_bits(allowed)

    def forbids(self, token_id: int) -> bool:
        if self.allowed is not None and not self.allowed[token_id // 8] >> token_id % 8 & 1:
            return True
        return any(token_id in each for each in self.banned)

    def apply(self, logits: "torch.Tensor") -> None:
        """Edits `[vocab_size]` logits in place."""
        import torch  # the simulated engine has the rules, but not this

        def place(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(values).to(logits.device)

        limit = torch.finfo(logits.dtype).max / 2  # so that the difference of any two is finite as well
        for token_ids, penalty, shifts in self.changes:
            index = place(token_ids)
            values = logits[index].double()
            if penalty != 1:
                values = torch.where(values > 0, values / penalty, values * penalty)
            if shifts is not None:
                values += place(shifts)
            logits[index] = values.clamp_(-limit, limit).to(logits.dtype)
        if self.banned:
            logits.index_fill_(0, place(np.concatenate(self.banned)), -math.inf)
        if self.allowed is not None:
            is_allowed = np.unpackbits(self.allowed, count=len(logits), bitorder="little")
            logits.masked_fill_(place(is_allowed == 0), -math.inf)


class Rule(Protocol):
    """Follows one answer, and edits the logits of its next token."""

    def apply(self, edits: Edits) -> None:
        """Adds its edits of the next token's logits. Calling it again does the same."""

    def advance(self, token_id: int) -> None:
        """Takes the token that was chosen."""


class Constraint(Rule, Protocol):
    """A rule on the answer proper, which waits while the model reasons."""

    def restart(self) -> None:
        """Forgets the tokens so far: they turned out to open the reasoning."""


def pack_bits(token_ids: TokenIds, vocab_size: int) -> np.ndarray:
    is_set = np.zeros(vocab_size, bool)
    is_set[np.asarray(token_ids, np.int64)] = True
    return np.packbits(is_set, bitorder="little")
