"""A planned step, as the scheduler hands it to a backend and its drafters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.engine.scheduling.sequence import Sequence


@dataclass(slots=True)
class Work:
    """A sequence's share of a step: its tokens from `start` to `end`, then a guess at the next ones."""

    sequence: Sequence
    start: int
    end: int
    logits_start: int  # at most `end`
    draft: list[int] = field(default_factory=list)

    @property
    def num_logits(self) -> int:
        return self.end - self.logits_start + len(self.draft)

    @property
    def catches_up(self) -> bool:
        return self.end == len(self.sequence.token_ids)

    def as_chunk(self) -> Chunk:
        sequence = self.sequence
        token_ids = sequence.token_ids[self.start : self.end] + self.draft
        return Chunk(
            token_ids,
            self.start,
            sequence.blocks,
            self.num_logits,
            sequence.window_blocks,
            sequence.state,
            sequence.is_long,
            adapter=sequence.adapter,
            shift=sequence.images.shift(self.start),
            image_rows=sequence.images.rows(self.start, self.end),
        )


Extend = Callable[[Work, list[int]], bool]  # lengthens a draft, and says whether there was room for all


class Drafter(Protocol):
    """Guesses for a whole batch at once."""

    def draft(self, batch: list[Work], extend: Extend) -> None: ...

    def record(self, batch: list[Work]) -> None:
        """Follows each step, once its new tokens are in their sequences."""
