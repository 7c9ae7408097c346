"""Keeps an ingress replica's models as the published state has them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

from ray import serve

from stopline.app.api.registry import ModelRegistry
from stopline.app.control import status
from stopline.app.control.publishing import CONFIRM, STATE, RevisionView, publish
from stopline.app.control.state import FleetState, Revision, name_of
from stopline.app.ingress.connect import SubgraphClient, connect
from stopline.app.ingress.served import ServedModel
from stopline.app.ingress.service import FailedModel, Service
from stopline.app.ingress.tenancy.tenants import Ledger
from stopline.deployments.channel import Handler, IncomingCall
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import Method
from stopline.deployments.serving.coordinator import call_coordinator
from stopline.deployments.serving.following import watch_config

logger = logging.getLogger("ray.serve")


class Follower:
    """`models` is always the one object, whose contents change."""

    def __init__(self, first: FleetState, ledger: Ledger) -> None:
        self.state = first
        self.models = ModelRegistry(first.settings, [])
        self._ledger = ledger
        self._connections: dict[str, SubgraphClient | FailedModel] = {}  # by revision
        self._served: dict[str, ServedModel] = {}  # by name
        self._changed = asyncio.Event()
        self._is_closed = False
        self._asking: dict[str, asyncio.Task[None]] = {}

    async def start(self) -> None:
        """Raises if the server's only model cannot be loaded here."""
        versions = self._watch()
        state = await anext(versions)
        await self._adopt(state, is_alone=len(state.revisions) == len(state.models) == 1, is_starting=True)
        self._following = asyncio.create_task(self._follow(versions))

    @property
    def connections(self) -> list[SubgraphClient]:
        """Of every revision, so a model has two while it rolls."""
        return [each for each in self._connections.values() if isinstance(each, SubgraphClient)]

    async def describe(self) -> dict[str, Any]:
        """For `/admin/status`. Raises `ServingError`."""
        asked = (call_coordinator(each) for each in ("list_groups", "read_scaling", "read_latencies"))
        observed = status.Observed(*await asyncio.gather(*asked))
        return status.describe(self.state, observed)

    def stop_admitting(self) -> int:
        """Returns how many requests are still open."""
        self._is_closed = True
        num_waiting = sum(model.num_waiting for model in self._served.values())
        return num_waiting + sum(each.pipeline.stop_admitting() for each in self.connections)

    def handlers(self) -> dict[Method, Handler]:
        async def confirm(asked: tuple[str, int], _: IncomingCall) -> dict[str, RevisionView] | None:
            build, version = asked
            if build != self.state.build:
                return None
            await self.wait_for(version)
            return {key: _view(each) for key, each in self._connections.items()}

        return {CONFIRM: confirm}

    async def wait_for(self, version: int) -> None:
        while self.state.version < version:
            await self._changed.wait()

    async def _watch(self) -> AsyncIterator[FleetState]:
        async for version, state in watch_config(self.state.build, STATE):
            if version >= self.state.version:
                yield state
                continue
            # A new coordinator knows nothing until a replica tells it.
            while True:
                with contextlib.suppress(ServingError):
                    await publish(call_coordinator, self.state, serve.get_replica_context().deployment)
                    break
                await asyncio.sleep(1)

    async def _follow(self, versions: AsyncIterator[FleetState]) -> None:
        async for state in versions:
            try:
                await self._adopt(state)
            except Exception:
                logger.exception("This replica could not take up a change of settings.")

    async def _adopt(self, state: FleetState, *, is_alone: bool = False, is_starting: bool = False) -> None:
        revisions = state.revisions
        for key, revision in revisions.items():
            if key not in self._connections:
                self._connections[key] = await connect(
                    revision.subgraph, self._ledger, is_alone=is_alone, is_starting=is_starting
                )
        # From here on nothing waits, so no request sees half of a change.
        self.state = state
        for key, connection in list(self._connections.items()):
            if key not in revisions:
                del self._connections[key]
            if isinstance(connection, SubgraphClient):
                if key not in revisions:
                    connection.close()
                    continue
                connection.reconfigure(revisions[key].settings)
                if self._is_closed:
                    connection.pipeline.stop_admitting()
        self._ledger.reconfigure(state.settings)
        self._list_models()
        self._learn_lengths()
        self._changed.set()
        self._changed = asyncio.Event()

    def _learn_lengths(self) -> None:
        """So that `/v1/models` has the length before the first answer. To ask would start a group."""
        for key, revision in self.state.revisions.items():
            connection, settings = self._connections[key], revision.settings
            is_running = revision.share and settings.min_replicas and isinstance(connection, SubgraphClient)
            if is_running and settings.engine == "tensorrt" and key not in self._asking:
                assert isinstance(connection, SubgraphClient)
                self._asking[key] = asyncio.create_task(connection.pipeline.learn_max_seq_len())

    def _list_models(self) -> None:
        before, self._served = self._served, {}
        models: list[Service | FailedModel] = []
        for model in self.state.models:
            name = name_of(model)
            own = self._connections[model.id] if isinstance(model, Revision) else model
            if isinstance(own, FailedModel):
                models.append(own)
                continue
            shares: dict[Service, int] = {
                connection.pipeline: revision.share
                for key, revision in self.state.revisions.items()
                if name_of(revision) == name
                and isinstance(connection := self._connections[key], SubgraphClient)
            }
            self._served[name] = served = before.pop(name, None) or ServedModel(shares)
            served.share_out(shares)
            models.append(served)
        for served in before.values():
            served.remove(self._served.values())
        self.models.update(self.state.settings, models)


def _view(connection: SubgraphClient | FailedModel) -> RevisionView:
    if isinstance(connection, FailedModel):
        return RevisionView(failure=connection.reason)
    has_text_stages = all(pool.peers for pool in connection.text_stages)
    num_groups = sum(not each.is_successor for each in connection.groups.peers)
    return RevisionView(connection.pipeline.num_open, num_groups, has_text_stages)
