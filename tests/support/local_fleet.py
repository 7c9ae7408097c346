"""A model's groups under their reconcilers, with the routes that steer them, all in one process."""

import asyncio
import contextlib
from types import SimpleNamespace

from stopline.app.api import rl
from stopline.app.api.registry import ModelRegistry
from stopline.app.graph.preflight import settle
from stopline.app.graph.settings import Settings
from stopline.app.ingress.control import ModelControl
from stopline.deployments.engine.mpi import worker
from stopline.deployments.engine.mpi.group import EngineGroup
from stopline.deployments.engine.pytorch.host import ModelHost
from stopline.deployments.engine.replica import Replica
from stopline.deployments.engine.weights.loader import WeightLoader
from stopline.deployments.engine.weights.reconciler import Reconciler
from stopline.deployments.fleet.tables.register import SharedState, StateRegister
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.control import DesiredState
from tests.support.api import serving
from tests.support.local import LocalService
from tests.support.waiting import eventually


class LoopGroup(EngineGroup):
    """Its rank 0 runs on the test's own loop, behind the real link."""

    async def _launch(self, spec, hosts):
        self._server = await self._loop.create_unix_server(self._accept, spec.link_path)
        self.rank = asyncio.create_task(worker.BackendLoop(ModelHost(spec)).run(spec.link_path))
        self.rank.add_done_callback(lambda rank: rank.cancelled() or self._break(repr(rank.exception())))


class LocalFleet(LocalService):
    """It begins with no group. Put a new `register` in place to lose the coordinator."""

    def __init__(self, settings, info):
        super().__init__(settings, info)
        self.register = StateRegister(warm_up_s=0)
        self.groups = []
        self.control = ModelControl(settings, self.engines.pool, self.share())

    async def call_coordinator(self, method, *arguments):
        if method == "release_state":
            return self.register.release(*arguments)
        return await self.register.exchange(*arguments)

    def share(self):
        return SharedState(
            self.settings.model_names[0], DesiredState.initial(self._info), self.call_coordinator
        )

    async def add_group(self, kind=LoopGroup):
        info, engine, shared = self._info, self.settings.backend_part(), self.share()
        replica = Replica(info.identity, info.fingerprint, self.meter, lambda: None, engine)
        group = SimpleNamespace(replica=replica, shared=shared, num_starts=0)

        async def start(model):
            group.num_starts += 1
            replica.group = await kind.start(
                model, engine, info.max_seq_len, replica.on_step, replica.on_broken, None, info.vocab_size
            )
            return replica.group

        group.loader = WeightLoader(self.settings.part(ModelConfig), engine, info, start)
        group.reconciler = Reconciler(replica, group.loader, shared)
        await group.reconciler.load()
        await self.engines.add(replica.handlers() | group.reconciler.handlers())
        group.server = self.engines.servers[-1]
        group.reconciler.start()
        self.groups.append(group)
        await eventually(lambda: len(self.engines.pool.peers) == len(self.groups))
        return group

    async def remove_group(self, group):
        self.groups.remove(group)
        group.server.close()
        group.reconciler.stop()
        await group.loader.close()
        await group.shared.close()

    def _start_engine(self, weights):
        pass


@contextlib.asynccontextmanager
async def serving_fleet(model, num_groups=1, **settings):
    chosen = {"engine": "pytorch", "device": "cpu", "kv_cache_memory": "8MiB", "max_seq_len": 512, **settings}
    chosen.setdefault("stream_interval_s", 0)  # a tiny model's whole answer would fit in one interval
    fleet = LocalFleet(*settle(Settings.parse({"model": str(model), **chosen}), has_gpus=False))
    models = ModelRegistry.of(fleet)
    try:
        for _ in range(num_groups):
            await fleet.add_group()
        async with serving(models, extra_routes=rl.routes(models, lambda: [fleet.control])) as api:
            fleet.http, fleet.url, fleet.models = api.http, api.url, models
            yield fleet
    finally:
        for group in fleet.groups.copy():
            await fleet.remove_group(group)
        await fleet.control.close()
        fleet._close_stages()
