"""Collects a serving process's garbage by the clock.

Python collects by the count of new objects. With thousands of open streams it then walks them all again
and again, which took nearly half of the CPU at 2,000. And after a flood it does not collect at all.
"""

import asyncio
import ctypes
import gc
import itertools
from functools import cache

_YOUNG_EVERY_S = 1.0
_YOUNG_FOR_EACH_FULL = 15

# Unasked, glibc gives back only the end of its heap. Other allocators need no such call.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


@cache  # once in a process; this also keeps the task
def start_collecting() -> asyncio.Task[None]:
    """Call it once the process has loaded what it keeps for good, which no collection walks again."""
    gc.freeze()
    return asyncio.create_task(_collect_forever())


async def _collect_forever() -> None:
    gc.disable()
    try:
        for number in itertools.count(1):
            await asyncio.sleep(_YOUNG_EVERY_S)
            if number % _YOUNG_FOR_EACH_FULL:
                gc.collect(1)
            else:
                gc.collect()
                await asyncio.to_thread(_malloc_trim, ctypes.c_size_t(0))
    finally:
        gc.enable()
