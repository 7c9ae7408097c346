"""The `OutputProcessor` of a job whose choices are independent, each one sequence in the engine."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct

from stopline.deployments.messages import Delta, Job, Output, Progress, SequenceRequest
from stopline.deployments.messages.control import ABORTED
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.postprocess.answers.choice import Choice


class Timeout(Struct, frozen=True, order=True):
    at: float  # Unix time
    name: str  # of the criterion that set it


def _derive_seed(seed: int | None, number: int) -> int | None:
    """Hashed, because with `seed + number` requests with neighbouring seeds would share choices."""
    if seed is None or number == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {number}".encode(), digest_size=8).digest(), "big") >> 1


class Choices:
    has_rounds = False

    def __init__(self, job: Job, choices: Sequence[Choice], timeout: Timeout | None) -> None:
        self._job = job
        self._open = dict(enumerate(choices))
        self._timeout = timeout
        self.deadline_at = timeout.at if timeout else None

    def pending(self) -> dict[int, SequenceRequest]:
        return {index: self._request(index, choice) for index, choice in self._open.items()}

    def _request(self, index: int, choice: Choice) -> SequenceRequest:
        return self._job.sequence(
            choice.prompt,
            choice.token_ids.copy(),
            choice.prompt.max_tokens,
            seed=_derive_seed(self._job.sampling.seed, index % self._job.n),
            prompt_logprobs=choice.prompt_logprobs,
        )

    def feed(self, output: Output) -> list[Delta]:
        if output.failure:
            raise ServingError.from_failure(output.failure)
        delta = self._open[output.sequence].feed(output)
        if delta is None:
            return []
        if delta.finish:
            del self._open[output.sequence]
        return [delta]

    def restore(self, index: int, delivered: Progress) -> None:
        if delivered.is_finished:
            del self._open[index]
            return
        again = Progress()
        if delta := self._open[index].feed(Output(index, delivered.token_ids, admission=delivered.admission)):
            again.add(delta)
        if again.is_finished or again.num_characters != delivered.num_characters:
            message = "the postprocessor died, and the stop criteria did not act the same way again"
            raise ServingError("unavailable", message)

    def wants(self, sequence: int) -> bool:
        return sequence in self._open

    def expire(self, is_aborted: bool = False) -> list[Delta]:
        choices, self._open = self._open.values(), {}
        name = ABORTED if is_aborted else self._timeout.name if self._timeout else None
        return [choice.expire(name) for choice in choices]
