"""Posts an engine group's status to the coordinator."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import ray
from msgspec.structs import replace
from ray import serve

from stopline.deployments.fleet.tables.group_table import POST_EVERY_S
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.status import GroupStatus
from stopline.deployments.serving.coordinator import call_coordinator


class StatusPoster:
    def __init__(self, model_name: str, **fields: Any) -> None:
        context = serve.get_replica_context()
        self._first = GroupStatus(
            id=context.replica_id.unique_id,
            deployment=context.deployment,
            model=model_name,
            node=ray.util.get_node_ip_address(),
            started_at=time.time(),
            **fields,
        )
        self._describe: Callable[[], dict[str, Any]] = dict
        self._posting = asyncio.create_task(self._repeat())

    async def follow(self, describe: Callable[[], dict[str, Any]]) -> None:
        """From now on `describe` gives the fields that change."""
        self._describe = describe
        await self._post()

    async def close(self) -> None:
        self._posting.cancel()
        await self._post(is_last=True)

    async def _post(self, is_last: bool = False) -> None:
        with contextlib.suppress(ServingError):
            await call_coordinator("post_group", replace(self._first, **self._describe()), is_last)

    async def _repeat(self) -> None:
        while True:
            await self._post()
            await asyncio.sleep(POST_EVERY_S)
