"""The one actor for each application. It holds the directory of replicas, their metrics, and tenants' limits.

Ray's own agents also export the metrics, but under load those leave series out for minutes, unannounced.
"""

import asyncio
import time
from functools import cache
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from stopline.deployments.fleet.broker import REPORT_EVERY_S, Broker
from stopline.deployments.fleet.config_store import ConfigStore
from stopline.deployments.fleet.directory import Directory, Listings
from stopline.deployments.fleet.group_table import GroupTable
from stopline.deployments.fleet.register import StateRegister
from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.scaler import Decision, DeploymentSize
from stopline.deployments.fleet.scaling.scalers import Scalers
from stopline.deployments.fleet.scaling.work import WorkSample
from stopline.deployments.messages.control import DesiredState
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.status import GroupStatus
from stopline.deployments.observability.recent import Latencies, RecentLatencies
from stopline.deployments.observability.registry import MetricsRegistry, Reading, Report
from stopline.deployments.serving.autoscaling import NAMESPACE, name_coordinator
from stopline.deployments.serving.ray_compat import HEAD_NODE_RESOURCE

_ANSWER_WAIT_S = 8.0  # longer than `listen` and `watch`, and within Prometheus's own 10 s
_UNUSED_S = 60.0


class CoordinatorClient:
    """For any event loop."""

    def __init__(self, application: str, *, may_start: bool = False) -> None:
        self._name = name_coordinator(application)
        self._may_start = may_start
        self._actor: Any = None

    async def call(self, method: str, *arguments: Any) -> Any:
        """Raises `ServingError` while the actor is away."""
        try:
            actor = self._actor = self._actor or await asyncio.to_thread(self._find)
            return await asyncio.wait_for(getattr(actor, method).remote(*arguments), _ANSWER_WAIT_S)
        except (RayError, asyncio.TimeoutError, LookupError) as error:
            self._actor = None
            message = f"the actor that holds the metrics and limits did not answer ({type(error).__name__})"
            raise ServingError("unavailable", message) from error

    def _find(self) -> Any:
        if not self._may_start:
            try:
                return ray.get_actor(self._name, NAMESPACE)
            except ValueError:
                raise LookupError(self._name) from None
        return _Coordinator.options(  # type: ignore[attr-defined]
            name=self._name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources={HEAD_NODE_RESOURCE: 0.001},  # which no autoscaler takes away
        ).remote()


@cache
def own_coordinator() -> CoordinatorClient:
    """In a replica."""
    return CoordinatorClient(serve.get_replica_context().app_name, may_start=True)


async def call_coordinator(method: str, *arguments: Any) -> Any:
    return await own_coordinator().call(method, *arguments)


@ray.remote
class _Coordinator(Broker):
    async def __init__(self) -> None:  # type: ignore[misc]
        super().__init__()
        self._actor_names = ""
        self._metrics = MetricsRegistry(lambda replica: replica in self._actor_names)
        self._directory = Directory()
        self._scalers = Scalers()
        self._states = StateRegister()
        self._configs = ConfigStore()
        self._groups = GroupTable()
        self._latencies = RecentLatencies()
        self._keys: dict[str, object] = {}  # by file
        self._started_at = self._posted_at = time.monotonic()
        self._leaving = asyncio.create_task(self._leave_when_unused())

    async def announce(self, stage: str, replica: str, listing: object) -> None:
        self._directory.announce(stage, replica, listing)
        self._posted_at = time.monotonic()

    async def watch(self, known_version: str) -> tuple[str, Listings | None]:
        return await self._directory.watch(known_version)

    async def exchange_state(
        self, key: str, holder: str, state: DesiredState, is_deciding: bool
    ) -> DesiredState:
        return await self._states.exchange(key, holder, state, is_deciding)

    async def release_state(self, key: str, holder: str) -> None:
        self._states.release(key, holder)

    async def publish(
        self, build: str, version: int, values: dict[str, bytes], rules: dict[str, ScalingRules]
    ) -> None:
        if self._configs.publish(build, version, values):
            self._scalers.set_rules(build, rules)

    async def watch_config(self, build: str, key: str, known_version: int) -> tuple[int, bytes | None]:
        return await self._configs.watch(build, key, known_version)

    async def post_group(self, group: GroupStatus, is_last: bool) -> None:
        self._groups.post(group, is_last)

    async def list_groups(self) -> list[GroupStatus]:
        return self._groups.read()

    async def read_latencies(self) -> Latencies:
        return self._latencies.read(time.monotonic())

    async def post(self, deployment: str, replica: str, report: Report, is_last: bool) -> None:
        self._metrics.post(deployment, replica, report, is_last)
        self._latencies.post(replica, report, time.monotonic())
        self._posted_at = time.monotonic()

    async def read(self) -> Reading:
        await asyncio.sleep(self._started_at + 2 * REPORT_EVERY_S - time.monotonic())  # for all to report
        await self._list_actors()
        return self._metrics.read()

    async def take_failure(self, deployment: str) -> bool:
        await self._list_actors()
        return self._metrics.take_failure(deployment)

    async def post_work(self, deployment: str, replica: str, sample: WorkSample, max_useful: float) -> None:
        self._scalers.hear(deployment, replica, sample, max_useful)

    async def scale(self, deployment: str, rules: str | tuple[Any, ...], counts: tuple[Any, ...]) -> int:
        """For the policy, which has none of our types."""
        known = rules if isinstance(rules, str) else ScalingRules(*rules)
        return self._scalers.decide(deployment, known, DeploymentSize(*counts), time.monotonic())

    async def read_scaling(self) -> dict[str, Decision]:
        """Each deployment's last change, with its time since the epoch."""
        shift_s = time.time() - time.monotonic()
        return {name: last._replace(at=last.at + shift_s) for name, last in self._scalers.read().items()}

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
