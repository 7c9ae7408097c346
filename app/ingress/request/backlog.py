"""A job's deltas on their way from the postprocessor to an API."""

import asyncio
from collections import defaultdict

from stopline.deployments.messages import Delta, Job, ScoredToken


class Backlog:
    """Deltas that the API has yet to take. While a reader lags, each choice's are merged into one.

    A prompt's scores come once, with its first choice. The other choices wait for them, and share them.
    """

    def __init__(self, job: Job) -> None:
        self.deltas: dict[int, Delta] = {}
        self._waiter: asyncio.Future[None] | None = None  # an `Event` would cost each token several calls
        self._n = job.n
        is_shared = job.n > 1 and job.sampling.prompt_logprobs is not None
        self._unbegun = set(range(len(job.prompts) * job.n) if is_shared else ())
        self._scores: dict[int, list[ScoredToken] | None] = {}  # by prompt, as is the next
        self._early: defaultdict[int, dict[int, Delta]] = defaultdict(dict)

    def add(self, delta: Delta) -> None:
        prompt, choice = divmod(delta.index, self._n)
        if delta.index not in self._unbegun:
            delta.merge_into(self.deltas)
        elif choice and prompt not in self._scores:
            delta.merge_into(self._early[prompt])
        else:
            scores = self._scores.setdefault(prompt, delta.prompt_logprobs)
            for each in (delta, *self._early.pop(prompt, {}).values()):
                self._unbegun.discard(each.index)
                each.prompt_logprobs = scores
                each.merge_into(self.deltas)
        self.wake()

    def wait(self) -> asyncio.Future[None]:
        """Until the next `add` or `wake`. There is only one reader."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self, _: object = None) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def pop(self) -> Delta:
        return self.deltas.pop(next(iter(self.deltas)))
