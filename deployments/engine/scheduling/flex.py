"""How much of each step flex sequences get. `spare_time` has the reasoning.

A step that brings an interactive request nearer its first token has none. One that only carries interactive
answers on may grow by a little. One that has no other work is kept short while requests are expected.
"""

import asyncio
import bisect
import math
from collections.abc import Callable

from stopline.deployments.engine.scheduling.news import count_load
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.work import Work
from stopline.deployments.fleet.timing.spare_time import SpareTime
from stopline.deployments.fleet.timing.step_fit import StepFit
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.messages.reports import StepLoad, Timing

MAX_STREAM_SLOWDOWN = 0.25


class FlexBudget:
    """For each step with flex work: `open`, then `take` while it `has_room`, then `close`."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.awaited: set[Sequence] = set()  # interactive, and without a first token
        self._clock = clock
        self._spare = SpareTime(clock)
        self._fit = StepFit()
        self._model = StepModel()
        self._last_step_s = 0.0
        self._left_s = 0.0  # of this step. What is overspent comes out of the next ones.
        self._is_alone = False

    @property
    def rest_s(self) -> float:
        return self._spare.rest_s

    @property
    def has_room(self) -> bool:
        return self._left_s >= 0

    @property
    def is_limited(self) -> bool:
        return self._left_s < math.inf

    def learn(self, timing: Timing) -> None:
        self._fit.add(timing)
        self._last_step_s = timing.seconds / timing.steps

    def note_first_tokens(self, batch: list[Work]) -> None:
        for work in batch:
            sequence, request = work.sequence, work.sequence.request
            if sequence in self.awaited and work.end >= len(request.prompt_ids) + len(request.output_ids):
                self.awaited.remove(sequence)
                # Where steps overlap, this one has only just been queued.
                waited_s = max(self._clock() - sequence.queued_at, self._last_step_s)
                self._spare.note_first_token(request.queue_key.tenant, waited_s)

    def open(self, interactive: list[Work]) -> bool:
        """Whether the step may have any."""
        if self.awaited or (not interactive and self.rest_s):
            return False
        self._model = model = self._fit.model or self._model
        self._is_alone = not interactive
        if interactive:
            step_s = model.predict_s(count_load(interactive))
            growth_s = min(2 * self._spare.allowed_delay_s, MAX_STREAM_SLOWDOWN * step_s)
            self._left_s = growth_s + min(self._left_s, 0)
        else:
            base_s = model.predict_s(StepLoad())
            self._left_s = self._spare.longest_step_s(base_s) - base_s
        return self.has_room

    def take(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could reach `end` stops. It has at least one token."""
        if not self.is_limited:
            return end
        start = sequence.num_computed

        def price_s(end: int) -> float:
            load = count_load([Work(sequence, start, end, end)])
            return self._model.predict_s(load) - self._model.predict_s(StepLoad())

        end = start + 1 + bisect.bisect_right(range(start + 2, end + 1), self._left_s, key=price_s)
        self._left_s -= price_s(end)
        return end

    def close(self, batch: list[Work]) -> None:
        if self._is_alone and self.is_limited and batch:
            self._spare.rest_after(self._model.predict_s(count_load(batch)), self._clock())


async def rest(rest_s: float, has_news: asyncio.Event) -> None:
    """For a backend whose scheduler asks for one. A request ends it."""
    timer = asyncio.get_running_loop().call_later(rest_s, has_news.set)
    try:
        await has_news.wait()
    finally:
        timer.cancel()
