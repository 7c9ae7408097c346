"""How long an engine step takes: a constant, and a price for each of four kinds of work. It has no clock."""

from collections.abc import Iterable

from pydantic import NonNegativeFloat

from stopline.deployments.messages.config import Config
from stopline.deployments.messages.reports import StepLoad

__all__ = ["StepLoad", "StepModel"]


class StepModel(Config):
    base_ms: NonNegativeFloat = 0
    prefill_token_ms: NonNegativeFloat = 0
    attended_pair_ms: NonNegativeFloat = 0
    decode_sequence_ms: NonNegativeFloat = 0
    context_token_ms: NonNegativeFloat = 0

    @staticmethod
    def from_prices(prices: Iterable[float]) -> "StepModel":
        return StepModel(**dict(zip(StepModel.model_fields, prices, strict=True)))

    @property
    def prices(self) -> tuple[float, ...]:
        return tuple(getattr(self, name) for name in StepModel.model_fields)

    def predict_s(self, load: StepLoad) -> float:
        return self.base_ms / 1000 + self.price_s(*load)

    def price_s(self, tokens: float, pairs: float, sequences: float, context: float) -> float:
        """What a `StepLoad` adds to the steps that it is spread over."""
        return (
            self.prefill_token_ms * tokens
            + self.attended_pair_ms * pairs
            + self.decode_sequence_ms * sequences
            + self.context_token_ms * context
        ) / 1000
