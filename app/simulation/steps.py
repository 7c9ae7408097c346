"""Runs the real scheduler on the virtual clock, and takes steps that only decode many at a time.

Until a sequence ends or comes, or the cache fills, each such step has the same batch and one more token of
context for each sequence. So the time of a run of them is a sum that needs no loop.
"""

import bisect
import sys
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
class _StepRun:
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
        self._pool = self.scheduler.pools[0]
        self._model = engine.profile
        self._block_size = block_size
        self._clock = clock
        self._on_step = on_step
        self._run: _StepRun | None = None
        self._is_busy = False

    def count_cached(self, sequence: Sequence) -> int:
        """The tokens of its prompt that the cache holds now."""
        return len(self._pool.find_prefix(self.scheduler.hash_prefix(sequence))) * self._block_size

    def count_held(self, sequence: Sequence) -> int:
        """Of a prompt that it has read. An engine's blocks are smaller than ours, and hold its end too."""
        num_cached, length = self.count_cached(sequence), len(sequence.token_ids)
        return length if length - num_cached <= self._block_size else num_cached

    def add(self, sequence: Sequence, on_turn: Callable[[], None] | None = None) -> None:
        """It must fit the cache. It waits for the step that is under way."""
        self.scheduler.add(sequence, on_turn)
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
        if load.prefill_tokens:
            load = self._leave_out_fetched(batch, load)
        growth_s = self._model.price_s(0, 0, 0, load.decode_sequences)
        self._run = run = _StepRun(batch, load, self._clock.now, self._model.predict_s(load), growth_s)
        if not load.prefill_tokens:
            run.num_steps = self._count_alike(batch)
        self._end_after(run, run.count_steps(MAX_RUN_S))

    def _leave_out_fetched(self, batch: list[Work], load: StepLoad) -> StepLoad:
        """An engine's blocks are smaller than ours, so more of a fetched prompt's end would have come."""
        spans = [
            (work.start, min(end, work.end - 1))
            for work in batch[load.decode_sequences :]
            if work.start < (end := work.sequence.fetched.stop) < work.start + self._block_size
        ]
        tokens, pairs, *_ = StepLoad.of(spans, ())
        return StepLoad(load.prefill_tokens - tokens, load.attended_pairs - pairs, *load[2:])

    def _count_alike(self, batch: list[Work]) -> int:
        """The scheduler gives a run's new blocks afterwards, so there must be enough for all of them."""
        stats, size = self.scheduler.stats(), self._block_size
        if len(batch) < stats.running:
            return 1
        spare_tokens = (stats.kv_blocks_total - stats.kv_blocks_used) // len(batch) * size
        fewest = sys.maxsize
        for work in batch:
            left, room = work.sequence.max_length - work.end, len(work.sequence.blocks) * size - work.start
            if left <= fewest or room + spare_tokens < fewest:
                fewest = min(fewest, left if left <= room else min(left - 1, room + spare_tokens))
        return fewest

    def _end_after(self, run: _StepRun, num_steps: int) -> None:
        run.num_steps = num_steps
        self._clock.call_at(run.started_at + run.count_s(num_steps), self._finish, run)

    def _finish(self, run: _StepRun) -> None:
        if run is not self._run:  # it was cut short
            return
        self._run = None
        scheduler, outputs, num_steps = self.scheduler, [], run.num_steps
        for work in run.batch:
            sequence = work.sequence
            if work.end < len(sequence.token_ids):
                continue
            new_ids = [sequence.id] * num_steps if work.end < sequence.max_length else []
            sequence.token_ids += new_ids
            work.end += num_steps - 1
            outputs.append(output := Output(sequence.id, new_ids, work.end + 1 >= sequence.max_length))
            if not sequence.has_output:
                sequence.has_output = True
                output.admission = Admission(cached_tokens=sequence.num_cached)
        scheduler.record(run.batch)
        for output in outputs:
            if output.finished:
                scheduler.remove(output.sequence)
        self._on_step(Step(outputs, scheduler.stats(), [run.describe()], scheduler.take_cache_changes()))
        self._start()
