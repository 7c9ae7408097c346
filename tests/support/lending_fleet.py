"""A `LocalService` with any number of groups, which lend each other blocks."""

from dataclasses import dataclass
from typing import Any

from stopline.app.graph.preflight import settle
from stopline.app.graph.settings import Settings
from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.engine.replica import Replica
from stopline.deployments.engine.transfer.warmth import warm_up
from stopline.deployments.messages.config import ModelConfig
from tests.support.local import LocalService, _open_backend
from tests.support.local_group import LocalGroup
from tests.support.waiting import eventually


@dataclass
class FleetGroup:
    backend: Any
    replica: Replica
    group: LocalGroup
    server: Any = None

    def kill(self):
        self.server.close()
        self.group.close()
        self.backend.close()


class LendingFleet(LocalService):
    """It starts with no group."""

    def __init__(self, model, **settings):
        self.members = []
        super().__init__(*settle(Settings.parse({"model": str(model), **settings}), has_gpus=False))

    async def add(self, role="mixed", weights="first weights"):
        info, engine = self._info, self.settings.backend_part()
        sizes = {"max_seq_len": info.max_seq_len, "vocab_size": info.vocab_size}
        spec = GroupSpec(
            model=self.settings.part(ModelConfig),
            engine=engine,
            link_path="",
            hosts=["127.0.0.1"],
            role=role,
            **sizes,
        )
        backend, replica = (
            _open_backend(spec),
            Replica(info.identity, weights, self.meter, lambda: None, engine),
        )
        replica.group = self.group = LocalGroup(backend, replica.on_step)
        self.members.append(member := FleetGroup(backend, replica, self.group))
        await warm_up(self.engines.listings, replica.loans.take)
        await self.engines.add(replica.handlers(), is_auxiliary=role == "prefill")
        member.server, name, lenders = self.engines.servers[-1], str(len(self.members)), self.routed._lenders
        groups = (lenders.readers if role == "prefill" else lenders.decoders).groups
        await eventually(
            lambda: lenders.terms.get(name) and name in groups and groups[name].report.info.lends_prefixes
        )
        return member

    def close(self):
        for member in self.members:
            member.kill()
        self._close_stages()

    def _start_engine(self, weights):
        pass
