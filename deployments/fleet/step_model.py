"""How long an engine step takes: a constant, and a price for each of four kinds of work. It has no clock."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import NonNegativeFloat

from stopline.deployments.messages.config import Config


class StepLoad(NamedTuple):
    prefill_tokens: int = 0
    attended_pairs: int = 0  # over the prefill tokens, how many tokens each attends to
    decode_sequences: int = 0
    context_tokens: int = 0  # of the decoding sequences together

    @classmethod
    def count(cls, chunks: Iterable[tuple[int, int]], contexts: Iterable[int]) -> "StepLoad":
        """From each prefill chunk's start and end, and each decoding sequence's length."""
        spans, lengths = list(chunks), list(contexts)
        return cls(
            sum(end - start for start, end in spans),
            sum((end - start) * (start + 1 + end) // 2 for start, end in spans),
            len(lengths),
            sum(lengths),
        )


class StepModel(Config):
    base_ms: NonNegativeFloat = 0
    prefill_token_ms: NonNegativeFloat = 0
    attended_pair_ms: NonNegativeFloat = 0
    decode_sequence_ms: NonNegativeFloat = 0
    context_token_ms: NonNegativeFloat = 0

    def predict_s(self, load: StepLoad) -> float:
        return (
            self.base_ms
            + self.prefill_token_ms * load.prefill_tokens
            + self.attended_pair_ms * load.attended_pairs
            + self.decode_sequence_ms * load.decode_sequences
            + self.context_token_ms * load.context_tokens
        ) / 1000
