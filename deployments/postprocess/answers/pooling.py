"""The `OutputProcessor` of a job to embed or rerank."""

from stopline.deployments.messages import Admission, Delta, Finish, Job, Output, Progress, SequenceRequest
from stopline.deployments.messages.errors import ServingError


class PoolingOutputs:
    """Gathers each prompt's vector, and gives them all in one delta."""

    has_rounds = False
    deadline_at: float | None = None

    def __init__(self, job: Job) -> None:
        self._open = {index: job.sequence(prompt, [], 0) for index, prompt in enumerate(job.prompts)}
        self._vectors = [b""] * len(job.prompts)
        self._admission: Admission | None = None
        self._finish = Finish(reason="stop", prompt_tokens=job.num_prompt_tokens, completion_tokens=0)

    def pending(self) -> dict[int, SequenceRequest]:
        return self._open.copy()

    def feed(self, output: Output) -> list[Delta]:
        if output.failure:
            raise ServingError.from_failure(output.failure)
        assert output.vector is not None, "an input ends with its one output"
        self._vectors[output.sequence] = output.vector
        del self._open[output.sequence]
        self._admission = self._admission or output.admission
        if self._open:
            return []
        return [Delta(0, vectors=self._vectors, finish=self._finish, admission=self._admission)]

    def restore(self, index: int, delivered: Progress) -> None:
        """The delta goes out only whole."""

    def wants(self, sequence: int) -> bool:
        return sequence in self._open

    def expire(self, is_aborted: bool = False) -> list[Delta]:
        """There is no part of a vector to give, so an aborted job stays pending."""
        return []
