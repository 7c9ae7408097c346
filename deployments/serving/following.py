"""Keeps a replica up to date with what has been published for it."""

import asyncio
import pickle
from collections.abc import AsyncIterator, Callable
from typing import Any

from ray import serve

from stopline.deployments.messages.config import Config
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.serving.coordinator import call_coordinator

_RETRY_S = 0.5


async def watch_config(build: str, key: str) -> AsyncIterator[tuple[int, Any]]:
    """Each version with its value, beginning with the present one. Version 0 has none."""
    known = -1
    while True:
        try:
            version, value = await call_coordinator("watch_config", build, key, known)
        except ServingError:
            known = -1  # a new coordinator knows nothing, even if it is given this version again
            await asyncio.sleep(_RETRY_S)
            continue
        if version != known:
            known = version
            yield version, value and await asyncio.to_thread(pickle.loads, value)


async def follow_settings(
    build: str, *configs: Config, on_change: Callable[[], None] = lambda: None
) -> asyncio.Task[None]:
    """Keeps `configs` at this deployment's live settings. Returns once they have the present ones."""
    versions = watch_config(build, serve.get_replica_context().deployment)

    async def take_next() -> None:
        if values := (await anext(versions))[1]:
            for config in configs:
                config.change_in_place(values)
            on_change()

    async def follow() -> None:
        while True:
            await take_next()

    await take_next()
    return asyncio.create_task(follow())
