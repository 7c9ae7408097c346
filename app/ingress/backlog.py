"""A job's deltas on their way from the postprocessor to an API."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable

from stopline.deployments.messages import Delta, Job, ScoredToken


class Backlog:
    """Deltas that the API has yet to take. While a reader lags, each choice's are merged into one.

    A prompt's scores come once, with its first choice. The other choices wait for them, and share them.
    """

    def __init__(self, job: Job) -> None:
        self.deltas: dict[int, Delta] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._n = job.n
        is_shared = job.n > 1 and job.sampling.prompt_logprobs is not None
        self._unbegun = set(range(len(job.prompts) * job.n) if is_shared else ())
        self._scores: dict[int, list[ScoredToken] | None] = {}  # by prompt, as is the next
        self._early: defaultdict[int, dict[int, Delta]] = defaultdict(dict)

    def add(self, delta: Delta) -> None:
        if delta.index not in self._unbegun:
            delta.merge_into(self.deltas)
        elif delta.index % self._n and delta.index // self._n not in self._scores:
            delta.merge_into(self._early[delta.index // self._n])
        else:
            for each in (delta, *self._early.pop(delta.index // self._n, {}).values()):
                self.share_scores(each)
                each.merge_into(self.deltas)
        self.wake()

    def share_scores(self, first: Delta) -> None:
        """Takes a choice's first delta, after that of its prompt's first choice."""
        self._unbegun.discard(first.index)
        first.prompt_logprobs = self._scores.setdefault(first.index // self._n, first.prompt_logprobs)

    def pop(self) -> Delta:
        return self.deltas.pop(next(iter(self.deltas)))

    def wait(self) -> Awaitable[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
