"""Tells a job's caller how many tokens have been made, so that one who leaves early is charged for them."""

import math
import time
from collections.abc import Callable

_EVERY_S = 0.1


class Tally:
    def __init__(self, on_made: Callable[[int], None]) -> None:
        self.num_made = 0
        self.num_streamed = 0
        self._on_made = on_made
        self._told_at = -math.inf

    def tell(self) -> None:
        """The running total, unless the streamed deltas already show it."""
        if self.num_made > self.num_streamed:
            self._told_at = time.monotonic()
            self._on_made(self.num_made)

    def tell_if_due(self) -> None:
        if time.monotonic() >= self._told_at + _EVERY_S:
            self.tell()
