"""Stands in for an engine group that failed to load, in a server with other models.

A replica that raised would fail the whole application's deployment.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from stopline.deployments.messages import Failure

RETRY_S = 300.0


class Unloaded:
    """Refuses every call that a `Replica` takes. In time it reports itself broken, and so is tried again."""

    def __init__(self, model_name: str, reason: str) -> None:
        self._failure = Failure("unavailable", f"model {model_name!r} failed to load: {reason}")
        self._retry_at = time.monotonic() + RETRY_S

    @property
    def broken_by(self) -> str | None:
        return self._failure.message if time.monotonic() > self._retry_at else None

    def reset_prefix_cache(self) -> None:
        """It has none."""

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Failure]]:
        async def refuse(*arguments: Any) -> Failure:
            return self._failure

        return refuse
