"""Runs the real scheduler on the virtual clock, and takes steps that only decode many at a time.

Until a sequence ends or comes, or the cache fills, each such step has the same batch and one more token of
context for each sequence. So the time of a run of them is a sum that needs no loop.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from stopline.app.simulation.clock import VirtualClock
from stopline.deployments.engine.scheduling.news import count_load
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.work import Work
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.engine.simulated.core import make_scheduler
from stopline.deployments.messages import Admission, Output, Step
from stopline.deployments.messages.reports import StepLoad, Timing

MAX_RUN_S = 1.0  # so that the scaler hears of tokens about when they are made


@dataclass(slots=True)
class _Run:
    batch: list[Work]
    load: StepLoad  # of its first step
    started_at: float
    first_s: float
    growth_s: float  # by which each step is longer than the one before
    num_steps: int = 1

    def count_s(self, num_steps: int) -> float:
        return num_steps * self.first_s + num_steps * (num_steps - 1) / 2 * self.growth_s

    def count_steps(self, seconds: float) -> int:
        """Those that have started so long after the first did."""
        return bisect.bisect_left(range(self.num_steps), seconds, lo=1, key=self.count_s)

    def describe(self) -> Timing:
        (tokens, pairs, sequences, context), steps = self.load, self.num_steps
        context = steps * context + steps * (steps - 1) // 2 * sequences
        return Timing(StepLoad(tokens, pairs, steps * sequences, context), self.count_s(steps), steps)


class Stepper:
    def __init__(
        self, engine: SimulatedConfig, block_size: int, clock: VirtualClock, on_step: Callable[[Step], None]
    ) -> None:
        self.scheduler = make_scheduler(engine, clock.read, block_size)
        self._model = engine.profile
        self._block_size = block_size
        self._clock = clock
        self._on_step = on_step
        self._run: _Run | None = None
        self._is_busy = False

    def add(self, sequence: Sequence) -> None:
        """It must fit the cache. It waits for the step that is under way."""
        self.scheduler.add(sequence)
        if not self._is_busy:
            self._is_busy = True
            self._clock.call_later(0, self._start)
        elif (run := self._run) and (
            begun := run.count_steps(self._clock.now - run.started_at)
        ) < run.num_steps:
            self._end_after(run, begun)

    def _start(self) -> None:
        if not (batch := self.scheduler.schedule()):
            self._is_busy = False
            return
        load = count_load(batch)
        growth_s = self._model.price_s(0, 0, 0, load.decode_sequences)
        self._run = run = _Run(batch, load, self._clock.now, self._model.predict_s(load), growth_s)
        if not load.prefill_tokens:
            run.num_steps = self._count_alike(batch)
        self._end_after(run, run.count_steps(MAX_RUN_S))

    def _count_alike(self, batch: list[Work]) -> int:
        """The scheduler gives a run's new blocks afterwards, so there must be enough for all of them."""
        stats, size = self.scheduler.stats(), self._block_size
        if len(batch) < stats.running:
            return 1
        spare_tokens = (stats.kv_blocks_total - stats.kv_blocks_used) // len(batch) * size
        counts = []
        for work in batch:
            left, room = work.sequence.max_length - work.end, len(work.sequence.blocks) * size - work.start
            counts.append(left if left <= room else min(left - 1, room + spare_tokens))
        return min(counts)

    def _end_after(self, run: _Run, num_steps: int) -> None:
        run.num_steps = num_steps
        self._clock.call_at(run.started_at + run.count_s(num_steps), self._finish, run)

    def _finish(self, run: _Run) -> None:
        if run is not self._run:  # it was cut short
            return
        self._run = None
        outputs = [self._generate(work, run.num_steps) for work in run.batch if work.catches_up]
        scheduler = self.scheduler
        scheduler.record(run.batch)
        for output in outputs:
            if output.finished:
                scheduler.remove(output.sequence)
        self._on_step(Step(outputs, scheduler.stats(), [run.describe()], scheduler.take_cache_changes()))
        self._start()

    def _generate(self, work: Work, num_steps: int) -> Output:
        sequence = work.sequence
        token_ids = [sequence.id] * min(num_steps, sequence.max_length - work.end)
        sequence.token_ids += token_ids
        work.end += num_steps - 1
        output = Output(sequence.id, token_ids, len(sequence.token_ids) == sequence.max_length)
        if not sequence.has_output:
            sequence.has_output = True
            output.admission = Admission(cached_tokens=sequence.num_cached)
        return output
