"""Runs several forward passes side by side, each on its share of the rank's threads.

Threads that split one small product wait for each other, and longest when the server's other processes take
a core. Passes that run side by side never do.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Result = TypeVar("Result")


class PassExecutor:
    def __init__(self, most: int) -> None:
        self._num_threads = self._num_free = torch.get_num_threads()
        self._count = min(most, self._num_threads)
        self._executor = ThreadPoolExecutor(self._count, thread_name_prefix="pass")

    @property
    def has_room(self) -> bool:
        return self._num_free > 0

    def start(self, work: Callable[[], Result], is_last: bool) -> asyncio.Future[Result]:
        """The last pass that waits gets all the free threads, so a lone request is answered soonest."""
        share = self._num_free if is_last else min(self._num_free, -(-self._num_threads // self._count))
        self._num_free -= share

        def run() -> Result:
            if torch.get_num_threads() != share:
                torch.set_num_threads(share)  # OpenMP and MKL keep this for each thread
            return work()

        def release(_: object) -> None:
            self._num_free += share

        future = asyncio.get_running_loop().run_in_executor(self._executor, run)
        future.add_done_callback(release)
        return future

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
