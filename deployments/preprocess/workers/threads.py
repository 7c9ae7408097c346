"""Threads for requests' blocking work, shared fairly among tenants."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stopline.deployments.fleet.queues.tiers import TieredSemaphore
from stopline.deployments.messages import QueueKey
from stopline.deployments.preprocess.workers.cancellation import cancellable_context

Result = TypeVar("Result")

MAX_AT_ONCE = 32  # each request has a thread, so that none queues behind a long one
_MAX_FLEX = 2  # more would keep the others from the interpreter's lock


class FairThreadPool:
    def __init__(self, name: str) -> None:
        self._semaphore = TieredSemaphore(MAX_AT_ONCE, _MAX_FLEX)
        # The spare threads are for those whom the semaphore lets in beside a flood.
        self._threads = ThreadPoolExecutor(4 * MAX_AT_ONCE, thread_name_prefix=name)

    async def run(self, queue_key: QueueKey, work: Callable[..., Result], *arguments: Any) -> Result:
        async with self._semaphore.enter(queue_key):
            with cancellable_context() as context:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, context.run, work, *arguments)
