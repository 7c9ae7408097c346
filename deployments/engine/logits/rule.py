"""What each rule is: a small object that follows one answer and edits the logits of its next token."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch


class Rule(Protocol):
    def apply(self, logits: torch.Tensor) -> None:
        """Edits the next token's logits, `[vocab_size]`, in place. Calling it again does the same."""

    def advance(self, token_id: int) -> None:
        """Takes the token that was chosen."""


class Constraint(Rule, Protocol):
    """A rule on the answer proper, which waits while the model reasons."""

    def restart(self) -> None:
        """Forgets the tokens so far: they turned out to open the reasoning."""


def as_index(token_ids: Sequence[int] | np.ndarray, logits: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.array(token_ids, dtype=np.int64)).to(logits.device)


def ban(logits: torch.Tensor, token_ids: Sequence[int] | np.ndarray) -> None:
    if len(token_ids):
        logits.index_fill_(0, as_index(token_ids, logits), -math.inf)
