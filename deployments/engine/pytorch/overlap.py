"""Keeps a GPU busy by queuing each step before the last one's tokens have come back.

    host     plan n+1, queue model n+1 | read n | advance rules, queue sampling n+1 | send n
    device   model n, sampling n                | model n+1                         | sampling n+1

Only the model runs ahead. Sampling is queued once the last token is known, so grammars and penalties are
exact. The price is one wasted token for a sequence that turns out to have ended. The device runs steps in
order, so its blocks can be given away at once.
"""

from stopline.deployments.engine.pytorch.sampler import is_open
from stopline.deployments.engine.pytorch.steps import Pending, QueuedSampler
from stopline.deployments.engine.scheduling.batch import Model
from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.messages import Output


class OverlappedSteps:
    """Not for drafts: the next step would depend on how many of their tokens were accepted."""

    def __init__(self, model: Model, scheduler: Scheduler, sampler: QueuedSampler) -> None:
        self._model = model
        self._scheduler = scheduler
        self._sampler = sampler
        self._pending: Pending | None = None

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work or self._pending is not None

    def abort(self, sequence_id: int) -> None:
        self._scheduler.remove(sequence_id)
        if self._pending is not None:
            self._pending.forget(sequence_id)

    def run(self) -> list[Output]:
        """Queues a step, and returns the outputs of the one before."""
        batch = self._scheduler.schedule()
        logits = self._model.forward([work.as_chunk() for work in batch]) if batch else None
        self._scheduler.record(batch)

        outputs = [] if self._pending is None else self._pending.collect()
        ended = {output.sequence for output in outputs if not is_open(output)}
        self._pending = None if logits is None else self._sampler.launch(batch, logits, ended)
        for sequence_id in ended.union(self._pending.last_ids if self._pending else ()):
            self._scheduler.remove(sequence_id)
        return outputs
