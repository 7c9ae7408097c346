"""The one actor for each application. It holds every replica's metrics, the tenants' broker and their keys.

Ray's own agents also export the metrics, but under load those leave series out for minutes, unannounced.
"""

import asyncio
import time
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from stopline.deployments.fleet.broker import REPORT_EVERY_S, Broker
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.observability.registry import MetricsRegistry, Reading, Report
from stopline.deployments.serving.ray_compat import HEAD_NODE_RESOURCE

_ANSWER_WAIT_S = 8.0  # longer than the broker's `listen`, and within Prometheus's own 10 s
_UNUSED_S = 60.0

_actor: Any = None


async def call_coordinator(method: str, *arguments: Any) -> Any:
    """From a replica, on any event loop. Raises `ServingError` while the actor is away."""
    global _actor
    try:
        actor = _actor = _actor or await asyncio.to_thread(_find_or_start)
        return await asyncio.wait_for(getattr(actor, method).remote(*arguments), _ANSWER_WAIT_S)
    except (RayError, asyncio.TimeoutError) as error:
        _actor = None
        message = f"the actor that holds the metrics and limits did not answer ({type(error).__name__})"
        raise ServingError("unavailable", message) from error


def _find_or_start() -> Any:
    return _Coordinator.options(  # type: ignore[attr-defined]
        name=f"coordinator of {serve.get_replica_context().app_name}",
        namespace="stopline",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources={HEAD_NODE_RESOURCE: 0.001},  # which no autoscaler takes away
    ).remote()


@ray.remote
class _Coordinator(Broker):
    async def __init__(self) -> None:  # type: ignore[misc]
        super().__init__()
        self._actor_names = ""
        self._metrics = MetricsRegistry(lambda replica: replica in self._actor_names)
        self._keys: dict[str, object] = {}  # by file
        self._started_at = self._posted_at = time.monotonic()
        self._leaving = asyncio.create_task(self._leave_when_unused())

    async def post(self, deployment: str, replica: str, report: Report, is_last: bool) -> None:
        self._metrics.post(deployment, replica, report, is_last)
        self._posted_at = time.monotonic()

    async def read(self) -> Reading:
        await asyncio.sleep(self._started_at + 2 * REPORT_EVERY_S - time.monotonic())  # for all to report
        await self._list_actors()
        return self._metrics.read()

    async def take_failure(self, deployment: str) -> bool:
        await self._list_actors()
        return self._metrics.take_failure(deployment)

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
