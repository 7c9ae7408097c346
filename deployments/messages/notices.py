"""Warnings: what a request asked for and will not get, told to its client and to the log.

Any code that works on a request before its first token calls `warn`. The transport collects, and says it in
its own way. Tasks and `asyncio.to_thread` inherit the collection; from the preprocessor it rides on the job.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("ray.serve")

MAX_WARNINGS = 16
MAX_LENGTH = 800
_MORE = "further warnings are left out"

_collection: ContextVar[tuple[list[str], str | None] | None] = ContextVar("warnings", default=None)


@contextmanager
def collecting(request_id: str | None = None) -> Iterator[list[str]]:
    """Gives the list that `warn` fills. With a `request_id`, each warning is logged as well."""
    warnings: list[str] = []
    token = _collection.set((warnings, request_id))
    try:
        yield warnings
    finally:
        _collection.reset(token)


def warn(message: str) -> None:
    """`message` is one short sentence that names what is at fault. It may hold the user's text."""
    if (collection := _collection.get()) is None:
        return
    warnings, request_id = collection
    message = message[:MAX_LENGTH] if len(warnings) < MAX_WARNINGS else _MORE
    if message not in warnings:
        warnings.append(message)
        if request_id is not None:
            logger.warning("request %s: %a", request_id, message)
