"""The order in which a step's parts run: schedule, run the model, sample, record."""

from collections.abc import Container
from typing import Protocol

from torch import Tensor

from stopline.deployments.engine.pytorch.sampler import is_open, sample
from stopline.deployments.engine.scheduling.batch import Model
from stopline.deployments.engine.scheduling.scheduler import Scheduler, Work
from stopline.deployments.messages import Output


class Pending(Protocol):
    """Draws that the host has yet to read. Meanwhile each sequence ends in a placeholder, a negative id."""

    @property
    def last_ids(self) -> list[int]:
        """The sequences that end here, whatever is drawn."""

    def forget(self, sequence_id: int) -> None: ...

    def collect(self) -> list[Output]:
        """Waits for the draws, and puts them in place of the placeholders."""


class QueuedSampler(Protocol):
    """The `sampler` of a model that can look up placeholders in its chunks."""

    def launch(self, batch: list[Work], logits: Tensor, ended: Container[int] = ()) -> Pending: ...


class Steps:
    """Each step is over before the next is planned."""

    def __init__(self, model: Model, scheduler: Scheduler, sampler: QueuedSampler | None) -> None:
        self._model = model
        self._scheduler = scheduler
        self._sampler = sampler

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def abort(self, sequence_id: int) -> None:
        self._scheduler.remove(sequence_id)

    def run(self) -> list[Output]:
        batch = self._scheduler.schedule()
        if not batch:
            return []
        logits = self._model.forward([work.as_chunk() for work in batch])
        outputs = self._sampler.launch(batch, logits).collect() if self._sampler else sample(batch, logits)
        self._scheduler.record(batch)
        for output in outputs:
            if not is_open(output):
                self._scheduler.remove(output.sequence)
        return outputs
