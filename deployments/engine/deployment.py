"""The engine on Serve: one replica is one MPI group, on one node or several."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stopline.deployments.channel import Address, Listing
from stopline.deployments.engine.backend import Role
from stopline.deployments.engine.launchers import get_launcher
from stopline.deployments.engine.mpi.daemons import Daemon, DaemonRelay
from stopline.deployments.engine.mpi.group import EngineGroup
from stopline.deployments.engine.mpi.mpirun import Hosts
from stopline.deployments.engine.replica import Replica
from stopline.deployments.engine.status import describe_group
from stopline.deployments.engine.transfer.warmth import warm_up
from stopline.deployments.engine.weights.loader import WeightLoader
from stopline.deployments.engine.weights.reconciler import Reconciler
from stopline.deployments.fleet.scaling.work import WorkMeter, WorkSample
from stopline.deployments.fleet.tables.register import SharedState
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import EngineConfig, ModelConfig, RoutingConfig
from stopline.deployments.messages.control import DesiredState
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.model.files.pin import check_files
from stopline.deployments.observability import metrics
from stopline.deployments.serving.coordinator import call_coordinator
from stopline.deployments.serving.discovery import own_discovery
from stopline.deployments.serving.failed_load import FailedLoad, fail_load
from stopline.deployments.serving.following import follow_settings
from stopline.deployments.serving.meter import ServeMeter, replaces_a_failure, send_last_report
from stopline.deployments.serving.stage import StageReplica
from stopline.deployments.serving.status import StatusPoster

logger = logging.getLogger("ray.serve")

_FLUSH_RESULTS_S = 0.5
_CONNECT_S = 0.5  # for callers to connect to a new group


@ray.remote
class EngineNode(Daemon):
    """Holds a further node's share of the group's GPUs. Ray ends it with the replica that made it."""

    def do(self, job: Callable[[], None]) -> None:
        job()

    def get_address(self) -> str:
        return str(ray.util.get_node_ip_address())


@serve.deployment
class Engine(StageReplica):
    needs_a_core = False

    async def __init__(  # type: ignore[misc]
        self,
        name: str,
        model: ModelConfig,
        engine: EngineConfig,
        info: ModelInfo,
        is_alone: bool,
        build: str,
        role: Role = "mixed",
        decoders: DeploymentHandle | None = None,
    ) -> None:
        """A prefill group is listed among its `decoders`, so that what is told to all reaches it."""
        self._role = role
        self._cleanup = contextlib.AsyncExitStack()
        self._meter = ServeMeter(name)
        self._leaving: asyncio.Task[None] | None = None
        self._nodes: list[Any] = []  # an actor lives as long as its handle
        self._replica: Replica | FailedLoad
        self._work = WorkMeter(RoutingConfig(), time.monotonic)
        self._following = await follow_settings(build, self._work.config)
        super().__init__()
        self._status = StatusPoster(name, role=role)
        self._shared = SharedState(name, DesiredState.initial(info), call_coordinator)
        try:
            replica = await self._load(model, engine, info)
        except Exception as error:
            await self._cleanup.aclose()
            failure = {"state": "failed", "failure": " ".join(str(error).split())[:1000] or repr(error)}
            await self._status.follow(failure.copy)
            await self._shared.close()
            self._replica = await fail_load(name, error, is_alone=is_alone)
            await self.refuse(self._replica.failure)
        else:
            stage = decoders.deployment_name if decoders else serve.get_replica_context().deployment
            others, handlers = own_discovery().find(stage), replica.handlers() | self._reconciler.handlers()
            await self.listen(handlers, stage, is_auxiliary=role == "prefill")
            self._reconciler.start()
            self._warming = asyncio.create_task(_warm_up(replica, others))
            _share_queue(replica)
            await self._status.follow(lambda: describe_group(replica, is_leaving=self.is_leaving))

    async def _load(self, model: ModelConfig, engine: EngineConfig, info: ModelInfo) -> Replica:
        await asyncio.to_thread(check_files, info, weights=False)
        await asyncio.to_thread(get_launcher(engine.engine).check, model, engine, info)
        hosts = await self._start_nodes()
        self._replica = replica = Replica(info.identity, info.fingerprint, self._meter, self._exit, engine)
        replica.reporter.watcher = self._work

        async def start_group(model: ModelConfig) -> EngineGroup:
            replica.group = group = await EngineGroup.start(
                model,
                engine,
                info.max_seq_len,
                replica.on_step,
                replica.on_broken,
                hosts,
                info.vocab_size,
                address=ray.util.get_node_ip_address(),
                role=self._role,
            )
            logger.info("Engine ready: %s", group.description)
            return group

        loader = WeightLoader(model, engine, info, start_group, self._on_nodes)
        self._cleanup.push_async_callback(loader.close)
        self._reconciler = Reconciler(replica, loader, self._shared)
        self._cleanup.callback(self._reconciler.stop)
        await self._reconciler.load()
        self._counting = asyncio.create_task(self._count_restart())
        return replica

    def measure_work(self, span_s: float) -> WorkSample | None:
        assert isinstance(self._replica, Replica)
        return self._work.sample(span_s, self.measure_open_s(span_s), self._replica.reporter)

    async def check_health(self) -> None:
        if isinstance(self._replica, FailedLoad):
            self._replica.check_health()
        elif self._replica.broken_by:
            raise RuntimeError(self._replica.broken_by)

    async def __del__(self) -> None:
        self.leave()
        if isinstance(self._replica, Replica):
            self._reconciler.stop()
        await self.drain()
        await self._cleanup.aclose()
        await self._status.close()
        await self._shared.close()
        if self._leaving is None:
            await send_last_report()

    async def _count_restart(self) -> None:
        if await replaces_a_failure():
            self._meter.record(metrics.GROUP_RESTARTS)

    async def _on_nodes(self, job: Callable[[], None]) -> None:
        try:
            await asyncio.gather(asyncio.to_thread(job), *(node.do.remote(job) for node in self._nodes))
        except RayTaskError as error:
            raise error.cause from None

    async def _start_nodes(self) -> Hosts | None:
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
        addresses = await asyncio.gather(*(node.get_address.remote() for node in nodes))
        relay = DaemonRelay(
            {address: node.run.remote for address, node in zip(addresses, nodes, strict=True)}
        )
        agent = await self._cleanup.enter_async_context(relay.listening())
        # Rank 0 inherits this, and listens there: other nodes may be unable to resolve its host's name.
        os.environ["MASTER_ADDR"] = own_address = ray.util.get_node_ip_address()
        return Hosts([own_address, *addresses], agent)

    def _exit(self) -> None:
        """Exits at once, so that Serve replaces this replica without waiting for health checks."""
        self.leave()

        async def close_and_exit() -> None:
            try:
                await asyncio.gather(self._cleanup.aclose(), asyncio.sleep(_FLUSH_RESULTS_S))
            finally:
                os._exit(1)

        self._leaving = asyncio.create_task(close_and_exit())


async def _warm_up(replica: Replica, others: Mapping[str, Listing]) -> None:
    with contextlib.suppress(ServingError):
        await replica.gate.wait()
        await warm_up(others, replica.loans.take)


def _share_queue(replica: Replica) -> None:
    """Has the calls that wait here routed again whenever another group has started."""
    context = serve.get_replica_context()
    known = {context.replica_id.unique_id}

    def on_listings(listings: Mapping[str, Listing]) -> None:
        groups = {
            name
            for name, listing in listings.items()
            if isinstance(listing, Address) and not listing.is_auxiliary
        }
        if groups - known:
            known.update(groups)
            turn_away = replica.queue.turn_away
            asyncio.get_running_loop().call_later(_CONNECT_S, turn_away, "the engine groups are full")

    own_discovery().subscribe(context.deployment, on_listings)
