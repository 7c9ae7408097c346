"""Stands in for a stage that failed to load, in a server with other models.

A replica that raised would fail the whole application's deployment.
"""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import StartupError

logger = logging.getLogger("ray.serve")

RETRY_S = 300.0


def log_failed_load(model_name: str, error: Exception) -> None:
    """Only an unforeseen error has its traceback logged."""
    logger.error("Not serving %s: %s", model_name, error, exc_info=not isinstance(error, StartupError))


class Unloaded:
    """Refuses every call that the stage takes. In time it reports itself broken, and so is tried again."""

    def __init__(self, model_name: str, error: Exception) -> None:
        log_failed_load(model_name, error)
        self._failure = Failure("unavailable", f"model {model_name!r} failed to load: {error}")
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
