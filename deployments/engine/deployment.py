"""The engine on Serve: one replica is one MPI group, on one node or several."""

import asyncio
import contextlib
import logging
import os

import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments import metrics
from deployments.config import EngineConfig, ModelConfig
from deployments.engine.daemons import Daemon, DaemonRelay
from deployments.engine.group import EngineGroup
from deployments.engine.launchers import get_launcher
from deployments.engine.mpirun import Hosts
from deployments.engine.replica import Replica
from deployments.messages import Done, EngineCall, Failure, ModelInfo, Route
from deployments.model.files import fingerprint_files, fingerprint_weights, locate
from deployments.serving import restarts
from deployments.serving.meter import ServeMeter

logger = logging.getLogger("ray.serve")

_FLUSH_RESULTS_S = 0.5


def _fetch_weights(model: ModelConfig, engine: EngineConfig) -> str:
    """Once for each node, before the ranks race to do it. Returns what tells these weights from others."""
    folder, prebuilt = locate(model, weights=engine.needs_weights), engine.prebuilt_folder
    files = fingerprint_files(sorted(prebuilt.glob("*.engine"))) if prebuilt else fingerprint_weights(folder)
    return f"{files}/{engine.dtype}/{engine.quantization}"


@ray.remote
class EngineNode(Daemon):
    """Holds a further node's share of the group's GPUs. Ray ends it with the replica that made it."""

    def prepare(self, model: ModelConfig, engine: EngineConfig) -> str:
        _fetch_weights(model, engine)
        return str(ray.util.get_node_ip_address())


@serve.deployment
class Engine:
    async def __init__(self, model: ModelConfig, engine: EngineConfig, info: ModelInfo) -> None:  # type: ignore[misc]
        self._cleanup = contextlib.AsyncExitStack()
        await asyncio.to_thread(get_launcher(engine.engine).check, model, engine, info)
        hosts, weights = await asyncio.gather(
            self._claim_nodes(model, engine), asyncio.to_thread(_fetch_weights, model, engine)
        )
        self._meter = meter = ServeMeter()
        self._replica = replica = Replica(info.identity, weights, meter, self._leave)
        replica.group = group = await EngineGroup.start(
            model, engine, info.max_seq_len, replica.on_step, replica.on_broken, hosts
        )
        self._cleanup.push_async_callback(group.close)
        if restarts.mark_running():
            meter.record(metrics.GROUP_RESTARTS)
        self._cleanup.callback(lambda: None if replica.broken_by else restarts.mark_stopped())
        logger.info("Engine ready: %s", group.description)

    async def generate(self, request: EngineCall, route: Route) -> Done | Failure:
        return await self._replica.generate(request, route)

    async def check_health(self) -> None:
        self._meter.repeat_gauges()
        if self._replica.broken_by:
            raise RuntimeError(self._replica.broken_by)

    async def __del__(self) -> None:
        await self._cleanup.aclose()

    async def _claim_nodes(self, model: ModelConfig, engine: EngineConfig) -> Hosts | None:
        """The replica sits in its placement group's first bundle; each further bundle is another node."""
        placement = ray.util.get_current_placement_group()
        if placement is None or placement.bundle_count == 1:
            return None
        nodes = [
            EngineNode.options(  # type: ignore[attr-defined]
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, index),
            ).remote()
            for index, bundle in enumerate(placement.bundle_specs)
            if index > 0
        ]
        addresses = await asyncio.gather(*(node.prepare.remote(model, engine) for node in nodes))
        relay = DaemonRelay(
            {address: node.run.remote for address, node in zip(addresses, nodes, strict=True)}
        )
        agent = await self._cleanup.enter_async_context(relay.listening())
        self._nodes = nodes  # an actor lives as long as its handle
        # Rank 0 inherits this, and listens there: other nodes may be unable to resolve its host's name.
        os.environ["MASTER_ADDR"] = own_address = ray.util.get_node_ip_address()
        return Hosts([own_address, *addresses], agent)

    def _leave(self) -> None:
        """Exits at once, so that routers drop this replica without waiting for health checks."""

        async def leave() -> None:
            try:
                await asyncio.gather(self._cleanup.aclose(), asyncio.sleep(_FLUSH_RESULTS_S))
            finally:
                os._exit(1)

        self._leaving = asyncio.create_task(leave())
