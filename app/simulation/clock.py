"""Time that passes only from one event to the next."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

HOP_S = 0.001  # for a message between a router and a group


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._numbers = itertools.count()

    def read(self) -> float:
        return self.now

    def call_at(self, at_s: float, action: Callable[..., None], *arguments: Any) -> None:
        """Events of one time happen in the order in which they were asked for."""
        heapq.heappush(self._events, (max(at_s, self.now), next(self._numbers), action, arguments))

    def call_later(self, delay_s: float, action: Callable[..., None], *arguments: Any) -> None:
        self.call_at(self.now + delay_s, action, *arguments)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
