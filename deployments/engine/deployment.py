"""The engine on Serve: one replica is one MPI group, on one node or several."""

import asyncio
import contextlib
import gc
import logging
import os
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stopline.deployments.engine.launchers import get_launcher
from stopline.deployments.engine.mpi.daemons import Daemon, DaemonRelay
from stopline.deployments.engine.mpi.group import EngineGroup
from stopline.deployments.engine.mpi.mpirun import Hosts
from stopline.deployments.engine.replica import Replica
from stopline.deployments.messages import Done, EngineCall, Failure, ModelInfo, Route
from stopline.deployments.messages.config import EngineConfig, ModelConfig
from stopline.deployments.model.files.pin import check_files
from stopline.deployments.observability import metrics
from stopline.deployments.serving.failed_load import FailedLoad, fail_load
from stopline.deployments.serving.meter import ServeMeter, replaces_a_failure, send_last_report
from stopline.deployments.serving.replica_counts import ReplicaCounts

logger = logging.getLogger("ray.serve")

_FLUSH_RESULTS_S = 0.5
_COUNT_GROUPS_EVERY_S = 2.0


@ray.remote
class EngineNode(Daemon):
    """Holds a further node's share of the group's GPUs. Ray ends it with the replica that made it."""

    def check_files(self, info: ModelInfo) -> None:
        check_files(info, weights=True)

    def prepare(self, model: ModelConfig, engine: EngineConfig) -> str:
        get_launcher(engine.engine).fetch_weights(model, engine)  # before this node's ranks race to do it
        return str(ray.util.get_node_ip_address())


@serve.deployment
class Engine:
    async def __init__(  # type: ignore[misc]
        self, name: str, model: ModelConfig, engine: EngineConfig, info: ModelInfo, is_alone: bool
    ) -> None:
        self._cleanup = contextlib.AsyncExitStack()
        self._meter = ServeMeter(name)
        self._leaving: asyncio.Task[None] | None = None
        self._nodes: list[Any] = []  # an actor lives as long as its handle
        self._replica: Replica | FailedLoad
        try:
            await self._load(model, engine, info)
        except Exception as error:
            await self._cleanup.aclose()
            self._replica = await fail_load(name, error, is_alone=is_alone)
        gc.freeze()  # or each full collection would stop every stream to walk all that was imported

    async def _load(self, model: ModelConfig, engine: EngineConfig, info: ModelInfo) -> None:
        launcher = get_launcher(engine.engine)
        await self._check_files(info)
        await asyncio.to_thread(launcher.check, model, engine, info)
        hosts, _ = await asyncio.gather(
            self._start_nodes(model, engine, info), asyncio.to_thread(launcher.fetch_weights, model, engine)
        )
        self._replica = replica = Replica(
            info.identity, info.fingerprint, self._meter, self._leave, engine.max_batch_size
        )
        replica.group = group = await EngineGroup.start(
            model, engine, info.max_seq_len, replica.on_step, replica.on_broken, hosts, info.vocab_size
        )
        self._cleanup.push_async_callback(group.close)
        await self._check_files(info)  # they may have changed while the ranks read them
        self._counting = asyncio.create_task(self._count_restart())
        self._cleanup.callback(asyncio.create_task(self._share_queue(replica)).cancel)
        logger.info("Engine ready: %s", group.description)

    async def generate(self, request: EngineCall, route: Route) -> Done | Failure:
        if isinstance(self._replica, FailedLoad):
            return self._replica.failure
        return await self._replica.generate(request, route)

    async def reset_prefix_cache(self) -> None:
        if isinstance(self._replica, Replica):
            self._replica.reset_prefix_cache()

    async def is_loaded(self) -> bool:
        return isinstance(self._replica, Replica)

    async def get_max_seq_len(self) -> int | None:
        return self._replica.group.max_seq_len if isinstance(self._replica, Replica) else None

    async def check_health(self) -> None:
        self._meter.repeat_gauges()
        if isinstance(self._replica, FailedLoad):
            self._replica.check_health()
        elif self._replica.broken_by:
            raise RuntimeError(self._replica.broken_by)

    async def __del__(self) -> None:
        await self._cleanup.aclose()
        if self._leaving is None:
            await send_last_report()

    async def _count_restart(self) -> None:
        if await replaces_a_failure():
            self._meter.record(metrics.GROUP_RESTARTS)

    async def _check_files(self, info: ModelInfo) -> None:
        others = (node.check_files.remote(info) for node in self._nodes)
        await asyncio.gather(asyncio.to_thread(check_files, info, weights=True), *others)

    async def _start_nodes(self, model: ModelConfig, engine: EngineConfig, info: ModelInfo) -> Hosts | None:
        """The replica sits in its placement group's first bundle; each further bundle is another node."""
        placement = ray.util.get_current_placement_group()
        if placement is None or placement.bundle_count == 1:
            return None
        self._nodes = nodes = [
            EngineNode.options(  # type: ignore[attr-defined]
                max_concurrency=2,  # `run` lasts as long as the group
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, index),
            ).remote()
            for index, bundle in enumerate(placement.bundle_specs)
            if index > 0
        ]
        await self._check_files(info)
        addresses = await asyncio.gather(*(node.prepare.remote(model, engine) for node in nodes))
        relay = DaemonRelay(
            {address: node.run.remote for address, node in zip(addresses, nodes, strict=True)}
        )
        agent = await self._cleanup.enter_async_context(relay.listening())
        # Rank 0 inherits this, and listens there: other nodes may be unable to resolve its host's name.
        os.environ["MASTER_ADDR"] = own_address = ray.util.get_node_ip_address()
        return Hosts([own_address, *addresses], agent)

    async def _share_queue(self, replica: Replica) -> None:
        """Has the calls that wait here routed again whenever another group has started."""
        counts, name, num_groups = ReplicaCounts(), serve.get_replica_context().deployment, 1
        while True:
            await asyncio.sleep(_COUNT_GROUPS_EVERY_S)
            if replica.queue.num_waiting:
                num_before, num_groups = num_groups, await counts.count_running(name)
                if num_groups > num_before:
                    replica.queue.turn_away("the engine groups are full")

    def _leave(self) -> None:
        """Exits at once, so that routers drop this replica without waiting for health checks."""

        async def leave() -> None:
            try:
                await asyncio.gather(self._cleanup.aclose(), asyncio.sleep(_FLUSH_RESULTS_S))
            finally:
                os._exit(1)

        self._leaving = asyncio.create_task(leave())
