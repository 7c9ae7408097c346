"""Lets work on a thread end with its caller. A thread cannot be interrupted, so it asks between steps."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

POLL_S = 0.05  # how often work that only waits should ask

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


async def run_cancellable(threads: Executor, work: Callable[..., Result], *arguments: Any) -> Result:
    cancelled, context = threading.Event(), Context()
    context.run(_cancelled.set, cancelled)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, context.run, work, *arguments)
    finally:
        cancelled.set()


def raise_if_cancelled() -> None:
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise asyncio.CancelledError


@contextmanager
def holding(semaphore: threading.Semaphore | None) -> Iterator[None]:
    while semaphore and not semaphore.acquire(timeout=POLL_S):
        raise_if_cancelled()
    try:
        yield
    finally:
        if semaphore:
            semaphore.release()
