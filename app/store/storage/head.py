"""The storage as one actor on the head node has it, so that every node sees the same file and folder."""

import asyncio
import hashlib
import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from stopline.app.store import errors
from stopline.app.store.config import StoreConfig
from stopline.app.store.sql.transaction import Transaction
from stopline.app.store.storage.contents import Contents
from stopline.app.store.storage.local import CONTENTS_WAIT_S, TRANSACTION_WAIT_S, LocalStorage
from stopline.app.store.waiting import within
from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.serving.ray_compat import HEAD_NODE_RESOURCE

_START_WAIT_S = 15.0
_UNUSED_S = 60.0


class HeadStorage:
    """Starts the actor on its first call, and again if that dies."""

    def __init__(self, config: StoreConfig, application: str, version: str) -> None:
        self._config = config
        # The actor outlives a redeployment, which may bring other settings or other code.
        digest = hashlib.sha256(f"{version} {config!r}".encode()).hexdigest()
        self._name = f"store of {application} {digest[:12]}"
        self._actor: Any = None

    async def transact(self, tenant: str, work: Callable[[Transaction], Any]) -> Any:
        return await self._call(TRANSACTION_WAIT_S, "transact", tenant, work)

    async def use_contents(self, work: Callable[[Contents], Any]) -> Any:
        """Beside PostgreSQL the actor leaves between uploads. All that this does can be done twice."""
        if self._actor:
            try:
                return await self._call(CONTENTS_WAIT_S, "use_contents", work)
            except ServingError:
                if self._actor:
                    raise
        return await self._call(CONTENTS_WAIT_S, "use_contents", work)

    async def is_unused(self) -> bool:
        """On the head node itself this starts no actor, so a server that keeps nothing has none."""
        if self._actor is None and await asyncio.to_thread(_is_on_head):
            return not await asyncio.to_thread(os.path.exists, self._config.sqlite_path)
        return await self._call(TRANSACTION_WAIT_S, "is_unused")

    async def _call(self, timeout_s: float, method: str, *arguments: Any) -> Any:
        try:
            actor = self._actor = self._actor or await asyncio.to_thread(self._find)
            result = await within(timeout_s + _START_WAIT_S, actor.call.remote(method, *arguments))
        except RayTaskError:
            raise
        except (RayError, asyncio.TimeoutError) as error:
            self._actor = None
            raise errors.unavailable("its process on the head node did not answer") from error
        if isinstance(result, Failure):
            raise ServingError.from_failure(result)
        return result

    def _find(self) -> Any:
        return _StoreActor.options(  # type: ignore[attr-defined]
            name=self._name,
            namespace="stopline",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources={HEAD_NODE_RESOURCE: 0.001},
            enable_task_events=False,
        ).remote(self._config)


@cache
def _is_on_head() -> bool:
    own = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == own and HEAD_NODE_RESOURCE in node["Resources"] for node in ray.nodes())


@ray.remote
class _StoreActor:
    async def __init__(self, config: StoreConfig) -> None:  # type: ignore[misc]
        self._storage = LocalStorage(config)
        self._used_at = time.monotonic()
        self._leaving = asyncio.create_task(self._leave_when_unused())

    async def call(self, method: str, *arguments: Any) -> Any:
        self._used_at = time.monotonic()
        try:
            return await getattr(self._storage, method)(*arguments)
        except ServingError as error:
            return error.failure

    async def _leave_when_unused(self) -> None:
        while time.monotonic() - self._used_at < _UNUSED_S:
            await asyncio.sleep(_UNUSED_S / 4)
        ray.kill(ray.get_runtime_context().current_actor)
