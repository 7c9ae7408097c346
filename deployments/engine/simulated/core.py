"""A simulated group's steps. It never waits: its caller lets each step's time pass, on any clock."""

from collections.abc import Callable
from typing import Protocol

from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity
from stopline.deployments.engine.scheduling.news import count_load
from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.work import Work
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.fleet.queues.fairness import FairQueue
from stopline.deployments.messages import Logprob, Output, Step
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.reports import Timing


class StandInModel(Protocol):
    """Stands in for the model, for one sequence."""

    @property
    def is_complete(self) -> bool:
        """The answer is over, although no ending id says so."""

    def score_prompt(self, count: int) -> list[Logprob]:
        """The prompt's next `count` tokens, starting from its second."""

    def draw(self) -> tuple[int, Logprob | None]:
        """The next token, scored if the request asks. Raises `ServingError`."""


def make_scheduler(
    engine: SimulatedConfig, clock: Callable[[], float], block_size: int = BLOCK_SIZE
) -> Scheduler:
    return Scheduler(
        capacity=Capacity(-(-engine.profile.kv_tokens // block_size), block_size=block_size),
        max_batch_size=engine.max_batch_size,
        max_batch_tokens=engine.batch_tokens,
        order=FairQueue(clock),
        prefix_caching=engine.prefix_caching,
        clock=clock,
    )


class SimulatedCore:
    def __init__(self, engine: SimulatedConfig, clock: Callable[[], float]) -> None:
        self._profile = engine.profile
        self.scheduler = make_scheduler(engine, clock)
        self._sources: dict[int, StandInModel] = {}
        self.batch: list[Work] = []  # of the step under way
        self._timings: list[Timing] = []

    def add(self, sequence: Sequence, source: StandInModel) -> None:
        """The sequence must fit the cache. One that comes during a step waits for the next."""
        self._sources[sequence.id] = source
        self.scheduler.add(sequence)

    def remove(self, sequence_id: int) -> None:
        self._sources.pop(sequence_id, None)
        self.scheduler.remove(sequence_id)

    def start_step(self) -> float:
        """Plans a step, and says how many seconds it takes."""
        self.batch = self.scheduler.schedule()
        if not self.batch:
            return 0.0
        seconds = self._profile.predict_s(load := count_load(self.batch))
        self._timings.append(Timing(load, seconds))
        self.scheduler.flex.learn(self._timings[-1])
        return seconds

    def finish_step(self) -> Step:
        batch = [work for work in self.batch if work.sequence.id in self._sources]
        self.batch = []
        outputs = [output for work in batch if (output := self._compute(work))]
        self.scheduler.record(batch)
        for output in outputs:
            if output.finished or output.failure:
                self.remove(output.sequence)
        timings, self._timings = self._timings, []
        return Step(outputs, self.scheduler.stats(), timings, self.scheduler.take_cache_changes())

    def _compute(self, work: Work) -> Output | None:
        sequence, source = work.sequence, self._sources[work.sequence.id]
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += source.score_prompt(min(sequence.num_unscored, work.num_logits))
        if not work.catches_up:
            return None
        output = Output(sequence.id, [], logprobs=None if sequence.request.sampling.logprobs is None else [])
        if not sequence.has_output:
            sequence.has_output = True
            output.admission = sequence.admission
            if len(sequence.token_ids) >= sequence.max_length or source.is_complete:
                output.finished = True
                return output
        try:
            token_id, logprob = source.draw()
        except ServingError as error:
            output.failure = error.failure
            return output
        sequence.token_ids.append(token_id)
        output.token_ids.append(token_id)
        if logprob:
            output.logprobs = [logprob]
        is_full = len(sequence.token_ids) >= sequence.max_length
        output.finished = is_full or token_id in sequence.request.ending_ids or source.is_complete
        return output
