"""What every stage's replica does for Serve, whose own calls carry none of its requests."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Mapping

import ray
from msgspec.structs import replace
from ray import serve

from stopline.deployments.channel import Handler, Listing, Server
from stopline.deployments.fleet.scaling.work import SAMPLE_EVERY_S, WorkSample
from stopline.deployments.fleet.tables.directory import ANNOUNCE_EVERY_S
from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import ServingError, StartupError
from stopline.deployments.messages.methods import Method
from stopline.deployments.observability import trail
from stopline.deployments.observability.json_log import DIRECTORY_VARIABLE, keep_json_lines
from stopline.deployments.serving import ray_compat
from stopline.deployments.serving.coordinator import call_coordinator
from stopline.deployments.serving.discovery import own_discovery
from stopline.deployments.serving.garbage import start_collecting

_COUNT_CORES_EVERY_S = 30.0


class StageReplica:
    """A deployment's base. Its constructor ends with `listen` or `refuse`; its `__del__` calls `drain`."""

    needs_a_core = True  # each replica is one event loop, so more of them than cores would only compete
    _server: Server | None = None
    _announcing: asyncio.Task[None] | None = None

    def __init__(self) -> None:
        if ray_compat.scales_by_serves_own_policy():
            raise StartupError(
                f"the autoscaling_config of {serve.get_replica_context().deployment} would never see any "
                "load: add 'policy: {policy_function: stopline.scale_by_load}' to it, or use the settings"
            )
        if folder := os.environ.get(DIRECTORY_VARIABLE):
            context = serve.get_replica_context()
            keep_json_lines(
                logging.getLogger("ray.serve"), folder, context.deployment, context.replica_id.unique_id
            )
        own_discovery()  # which starts the coordinator while this replica loads
        self._counted_open_s = 0.0
        self._cores = 0.0, -_COUNT_CORES_EVERY_S

    async def listen(
        self, handlers: Mapping[Method, Handler], stage: str | None = None, *, is_auxiliary: bool = False
    ) -> None:
        """Takes calls from now on, as a replica of `stage`, or else of its own deployment."""
        server = Server(handlers)
        address = await server.listen(ray.util.get_node_ip_address())
        self._server = server
        self._posting = asyncio.create_task(self._post_work())
        await self._announce(replace(address, is_auxiliary=is_auxiliary), stage)

    async def refuse(self, failure: Failure) -> None:
        """Takes no calls. While no other replica does either, callers get `failure`."""
        await self._announce(failure, None)

    @property
    def is_leaving(self) -> bool:
        return bool(self._server and self._server.is_leaving)

    def leave(self) -> None:
        if self._announcing:
            self._announcing.cancel()
        if self._server:
            self._server.leave()

    async def drain(self) -> None:
        """Serve waits for `__del__`, for up to its `graceful_shutdown_timeout_s`."""
        self.leave()
        if self._server:
            await self._server.drain()
        trail.flush()

    async def wake(self) -> None:
        """What a caller asks through Serve while it knows of no replica."""

    def measure_open_s(self, span_s: float) -> float:
        """For how long requests were open since the last call, `span_s` ago, in sum. No short one escapes."""
        before_s, self._counted_open_s = (
            self._counted_open_s,
            self._server.count_open_s() if self._server else 0,
        )
        return self._counted_open_s - before_s

    def measure_work(self, span_s: float) -> WorkSample | None:
        """None if there was none."""
        return WorkSample(span_s, open_s) if (open_s := self.measure_open_s(span_s)) else None

    async def _post_work(self) -> None:
        context, sampled_at = serve.get_replica_context(), time.monotonic()
        names = context.deployment, context.replica_id.unique_id
        while True:
            await asyncio.sleep(SAMPLE_EVERY_S)
            before, sampled_at = sampled_at, time.monotonic()
            if (sample := self.measure_work(sampled_at - before)) is not None:
                with contextlib.suppress(ServingError):
                    await call_coordinator("post_work", *names, sample, await self._count_usable_cores())

    async def _count_usable_cores(self) -> float:
        # Replicas that reserve CPUs are bounded by Ray, and those left pending are what adds nodes.
        if not self.needs_a_core or ray.get_runtime_context().get_assigned_resources().get("CPU"):
            return math.inf
        if time.monotonic() - self._cores[1] >= _COUNT_CORES_EVERY_S:
            self._cores = (await asyncio.to_thread(ray.cluster_resources)).get("CPU", 0), time.monotonic()
        return max(1, round(self._cores[0]))

    async def _announce(self, listing: Listing, stage: str | None) -> None:
        context = serve.get_replica_context()

        async def announce(listing: Listing | None) -> None:
            with contextlib.suppress(ServingError):
                name = context.replica_id.unique_id
                await call_coordinator("announce", stage or context.deployment, name, listing)

        async def repeat() -> None:
            try:
                while True:
                    await asyncio.sleep(ANNOUNCE_EVERY_S)
                    await announce(listing)
            finally:
                await announce(None)

        start_collecting()
        await announce(listing)
        self._announcing = asyncio.create_task(repeat())
