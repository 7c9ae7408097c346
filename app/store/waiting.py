"""Before Python 3.12, `asyncio.wait_for` swallows a cancellation that comes together with its result."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

Result = TypeVar("Result")


async def within(timeout_s: float, work: Awaitable[Result]) -> Result:
    """Raises `asyncio.TimeoutError`."""
    future = asyncio.ensure_future(work)
    try:
        await asyncio.wait([future], timeout=timeout_s)
    finally:
        is_late = future.cancel()
        if not is_late and not future.cancelled():
            future.exception()  # seen, even if the caller has been cancelled
    if is_late:
        raise asyncio.TimeoutError
    return future.result()
