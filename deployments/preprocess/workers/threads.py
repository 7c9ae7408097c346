"""Threads for requests' blocking work, shared fairly among tenants."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stopline.deployments.fleet.fairness import FairSemaphore
from stopline.deployments.messages import QueueKey
from stopline.deployments.preprocess.workers.cancellation import run_cancellable

Result = TypeVar("Result")

MAX_AT_ONCE = 32  # each request has a thread, so that none queues behind a long one


class Lane:
    def __init__(self, name: str) -> None:
        self._turnstile = FairSemaphore(MAX_AT_ONCE)
        # The spare threads are for those whom the turnstile lets in beside a flood.
        self._threads = ThreadPoolExecutor(4 * MAX_AT_ONCE, thread_name_prefix=name)

    async def run(self, queue_key: QueueKey, work: Callable[..., Result], *arguments: Any) -> Result:
        async with self._turnstile.enter(queue_key):
            return await run_cancellable(self._threads, work, *arguments)
