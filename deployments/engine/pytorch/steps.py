"""The order in which a step's parts run: schedule, run the model, sample, record.

A GPU is kept busy by queuing each step before the last one's tokens have come back.

    host     plan n+1, queue model n+1 | read n | advance rules, queue sampling n+1 | send n
    device   model n, sampling n                | model n+1                         | sampling n+1

Only the model runs ahead. Sampling is queued once the last token is known, so grammars and penalties are
exact. The price is one wasted token for a sequence that turns out to have ended. The device runs steps in
order, so its blocks can be given away at once.
"""

import time
from typing import TYPE_CHECKING

from torch import Tensor

from stopline.deployments.engine.pytorch.runner import Runner
from stopline.deployments.engine.pytorch.sampling.host import is_open, sample
from stopline.deployments.engine.scheduling.news import count_load
from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.engine.scheduling.work import Work
from stopline.deployments.engine.transfer.mover import Mover
from stopline.deployments.messages import Output
from stopline.deployments.messages.reports import StepLoad, Timing

if TYPE_CHECKING:
    from stopline.deployments.engine.pytorch.sampling.device import DeviceSampler, Draws  # brings in Triton


class Steps:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        sampler: "DeviceSampler | None",
        mover: Mover | None = None,
    ) -> None:
        self._mover = mover
        self._runner = runner
        self._scheduler = scheduler
        self._sampler = sampler
        self._pending: Draws | None = None
        self._timings: list[Timing] = []
        self._pending_load = StepLoad()
        self._busy_since: float | None = None  # the last step's end, if it left work

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work or self._pending is not None

    @property
    def rest_s(self) -> float:
        return self._scheduler.rest_s if self._pending is None else 0.0

    def abort(self, sequence_id: int) -> None:
        self._scheduler.remove(sequence_id)
        if self._mover:
            self._mover.abort(sequence_id)
        if self._pending is not None:
            self._pending.forget(sequence_id)
        if not self.has_work:
            self._busy_since = None

    def run(self) -> list[Output]:
        """Runs a step. Where steps overlap, the outputs are those of the one before."""
        started_at = self._busy_since or time.monotonic()
        batch = self._scheduler.schedule()
        load, was_pending = count_load(batch), self._pending is not None
        if self._mover:
            self._mover.before_step(batch)
        outputs = self._compute(batch)
        if self._mover:
            outputs = self._mover.after_step() + outputs
        if was_pending or self._pending is not None:  # this call has waited for the step before
            load, self._pending_load = self._pending_load, load
        ended_at = time.monotonic()
        if any(load):
            self._timings.append(Timing(load, ended_at - started_at))
            self._scheduler.flex.learn(self._timings[-1])
        self._busy_since = ended_at if self.has_work and not self.rest_s else None
        return outputs

    def take_timings(self) -> list[Timing]:
        """From one step's end to the next one's, since a stream also waits for what happens in between."""
        timings, self._timings = self._timings, []
        return timings

    def _compute(self, batch: list[Work]) -> list[Output]:
        logits = self._runner.forward([work.as_chunk() for work in batch]) if batch else None
        # With drafts, the next step depends on how many of their tokens are accepted.
        if self._sampler and not self._scheduler.drafters:
            return self._overlap(self._sampler, batch, logits)
        if logits is None:
            return []
        outputs = (
            self._sampler.launch(batch, logits).collect()
            if self._sampler
            else sample(batch, logits, self._runner.draw)
        )
        self._scheduler.record(batch)
        for output in outputs:
            if not is_open(output):
                self._scheduler.remove(output.sequence)
        return outputs

    def _overlap(self, sampler: "DeviceSampler", batch: list[Work], logits: Tensor | None) -> list[Output]:
        self._scheduler.record(batch)
        outputs = [] if self._pending is None else self._pending.collect()
        ended = {output.sequence for output in outputs if not is_open(output)}
        self._pending = None if logits is None else sampler.launch(batch, logits, ended)
        for sequence_id in ended.union(self._pending.last_ids if self._pending else ()):
            self._scheduler.remove(sequence_id)
        return outputs
