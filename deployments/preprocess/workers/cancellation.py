"""Lets work on a thread end with its caller. A thread cannot be interrupted, so it asks between steps."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar

POLL_S = 0.05  # how often work that only waits should ask

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


@contextmanager
def cancellable_context() -> Iterator[Context]:
    """Work that runs in it counts as cancelled once the block is left."""
    cancelled, context = threading.Event(), Context()
    context.run(_cancelled.set, cancelled)
    try:
        yield context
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
