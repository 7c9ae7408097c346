"""Hosts the tables that replicas share. Each is a class of its own, with no Ray; this only passes calls on.

Replicas say again and again what they have told it, so a new coordinator has it all back within seconds.
"""

import asyncio
import time
from typing import Any

import ray
from msgspec.structs import replace

from stopline.deployments.channel import Address, Listing
from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.scaler import Decision, DeploymentSize
from stopline.deployments.fleet.scaling.scalers import Scalers
from stopline.deployments.fleet.scaling.work import WorkSample
from stopline.deployments.fleet.tables.broker import REPORT_EVERY_S, Broker
from stopline.deployments.fleet.tables.config_store import ConfigStore
from stopline.deployments.fleet.tables.directory import Directory, Listings
from stopline.deployments.fleet.tables.group_table import GroupTable
from stopline.deployments.fleet.tables.register import StateRegister
from stopline.deployments.messages.control import DesiredState
from stopline.deployments.messages.status import GroupStatus
from stopline.deployments.observability.recent import Latencies, RecentLatencies
from stopline.deployments.observability.registry import MetricsRegistry, Reading, Report

_UNUSED_S = 60.0


def _as_successor(listing: Listing) -> Address | None:
    return (
        replace(listing, is_successor=True)
        if isinstance(listing, Address) and not listing.is_auxiliary
        else None
    )


@ray.remote
class Coordinator(Broker):
    """As a `Broker`, it also holds the tenants' limits."""

    async def __init__(self) -> None:  # type: ignore[misc]
        super().__init__()
        self._actor_names = ""
        self._metrics = MetricsRegistry(lambda replica: replica in self._actor_names)
        self._directory = Directory(_as_successor)
        self._scalers = Scalers()
        self._states = StateRegister()
        self._configs = ConfigStore()
        self._groups = GroupTable()
        self._latencies = RecentLatencies()
        self._keys: dict[str, object] = {}  # by file
        self._started_at = self._posted_at = time.monotonic()
        self._leaving = asyncio.create_task(self._leave_when_unused())

    # Which replicas there are.

    async def announce(self, stage: str, replica: str, listing: object) -> None:
        self._directory.announce(stage, replica, listing)
        self._posted_at = time.monotonic()

    async def watch_directory(self, known_version: str) -> tuple[str, Listings | None]:
        return await self._directory.watch(known_version)

    # What the operator asks of them: settings, and each model's weights, pause and sleep.

    async def publish(
        self,
        build: str,
        version: int,
        values: dict[str, bytes],
        rules: dict[str, ScalingRules],
        successors: dict[str, str],
    ) -> None:
        if self._configs.publish(build, version, values):
            self._scalers.set_rules(build, rules)
            self._directory.set_successors(successors)

    async def watch_config(self, build: str, key: str, known_version: int) -> tuple[int, bytes | None]:
        return await self._configs.watch(build, key, known_version)

    async def exchange_state(
        self, key: str, holder: str, state: DesiredState, is_deciding: bool
    ) -> DesiredState:
        return await self._states.exchange(key, holder, state, is_deciding)

    async def release_state(self, key: str, holder: str) -> None:
        self._states.release(key, holder)

    # How many there should be.

    async def post_work(self, deployment: str, replica: str, sample: WorkSample, max_useful: float) -> None:
        self._scalers.hear(deployment, replica, sample, max_useful)

    async def scale(self, deployment: str, rules: str | tuple[Any, ...], counts: tuple[Any, ...]) -> int:
        """For the policy, which has none of our types."""
        known = rules if isinstance(rules, str) else ScalingRules(*rules)
        return self._scalers.decide(deployment, known, DeploymentSize(*counts), time.monotonic())

    async def may_start(self, deployment: str) -> bool:
        return self._scalers.may_start(deployment)

    async def read_scaling(self) -> dict[str, Decision]:
        """Each deployment's last change, with its time since the epoch."""
        shift_s = time.time() - time.monotonic()
        return {name: last._replace(at=last.at + shift_s) for name, last in self._scalers.read().items()}

    # How they are doing. Ray's own agents export the metrics too, but under load they leave series out.

    async def post_metrics(self, deployment: str, replica: str, report: Report, is_last: bool) -> None:
        self._metrics.post(deployment, replica, report, is_last)
        self._latencies.post(replica, report, time.monotonic())
        self._posted_at = time.monotonic()

    async def read_metrics(self) -> Reading:
        await asyncio.sleep(self._started_at + 2 * REPORT_EVERY_S - time.monotonic())  # for all to report
        await self._list_actors()
        return self._metrics.read()

    async def read_latencies(self) -> Latencies:
        return self._latencies.read(time.monotonic())

    async def take_failure(self, deployment: str) -> bool:
        await self._list_actors()
        return self._metrics.take_failure(deployment)

    async def post_group(self, group: GroupStatus, is_last: bool) -> None:
        self._groups.post(group, is_last)

    async def list_groups(self) -> list[GroupStatus]:
        return self._groups.read()

    # The last good API keys, for an ingress replica that starts while their file is wrong.

    async def put_keys(self, file: str, keys: object) -> None:
        self._keys[file] = keys

    async def get_keys(self, file: str) -> object:
        return self._keys.get(file)

    async def _list_actors(self) -> None:
        """A replica's id is part of its actor's name."""
        actors = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        self._actor_names = " ".join(actor["name"] for actor in actors)

    async def _leave_when_unused(self) -> None:
        while time.monotonic() - self._posted_at < _UNUSED_S:
            await asyncio.sleep(_UNUSED_S / 4)
        ray.kill(ray.get_runtime_context().current_actor)
