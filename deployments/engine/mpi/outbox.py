"""Lets quick steps share a write to the replica, while nobody is waiting for their tokens.

Each write wakes two processes, whose caches the model has just emptied. On cores that they share with the
ranks, that costs several times what the tokens themselves do.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from stopline.deployments.messages import Step

_MAX_HOLD_S = 0.05  # steps also carry the load that routers go by


class Outbox:
    def __init__(self, send: Callable[..., None], clock: Callable[[], float] = time.monotonic) -> None:
        self._send, self._clock = send, clock
        self._holds_s: dict[int, float] = {}  # by sequence
        self._held: list[Step] = []
        self._sent_at = self._stepped_at = self._due_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def allow(self, sequence_id: int, hold_s: float) -> None:
        """For how long this sequence's later tokens may wait. Its first and its last never do."""
        if hold_s:
            self._holds_s[sequence_id] = min(hold_s, _MAX_HOLD_S)

    def forget(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            self._holds_s.pop(sequence_id, None)

    def add(self, step: Step) -> None:
        """It is held only if a next step of the same length would end in time."""
        now = self._clock()
        step_s, self._stepped_at = now - self._stepped_at, now
        self._held.append(step)
        self._due_at = min(self._due_at, self._sent_at + self._take_hold_s(step))
        if now + step_s > self._due_at:
            self.flush()
        elif self._timer is None:  # in case no step follows
            self._timer = asyncio.get_running_loop().call_later(self._due_at - now, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._held:
            self._send(*self._held)
            self._sent_at = self._clock()
        self._held, self._timer, self._due_at = [], None, math.inf

    def _take_hold_s(self, step: Step) -> float:
        hold_s = _MAX_HOLD_S if step.outputs and not step.lending else 0.0
        for output in step.outputs:
            if output.finished or output.failure:
                self._holds_s.pop(output.sequence, None)
            hold_s = 0.0 if output.admission else min(hold_s, self._holds_s.get(output.sequence, 0.0))
        return hold_s
