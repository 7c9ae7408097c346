"""The one actor for each application that holds every replica's metrics, and brokers the tenants' limits.

Ray's own agents also export the metrics, but under load those leave series out for minutes, unannounced.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.exceptions import RayError

from stopline.deployments.fleet.broker import Broker
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.observability.registry import MetricsRegistry, Reading, Report

REPORT_EVERY_S = 1.0
_UNUSED_S = 60.0


def find_board(application: str) -> Any:
    """Starts it if need be. It lives on the head node, which no autoscaler takes away."""
    return _Coordinator.options(  # type: ignore[attr-defined]
        name=f"board of {application}",
        namespace="stopline",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources={"node:__internal_head__": 0.001},
    ).remote()


class RemoteBroker:
    """Has the methods of `Broker`, which raise `ServingError` while the board is away."""

    def __init__(self, application: str) -> None:
        self._application = application
        self._board: Any = None

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        async def call(*arguments: Any) -> Any:
            try:
                board = self._board = self._board or await asyncio.to_thread(find_board, self._application)
                return await getattr(board, method).remote(*arguments)
            except RayError as error:
                self._board = None
                raise ServingError("unavailable", f"the board failed ({type(error).__name__})") from error

        return call


@ray.remote
class _Coordinator(Broker):
    def __init__(self) -> None:
        super().__init__()
        self._actor_names = ""
        self._board = MetricsRegistry(lambda replica: replica in self._actor_names)
        self._started_at = self._posted_at = time.monotonic()
        self._leaving: asyncio.Task[None] | None = None

    async def post(self, deployment: str, replica: str, report: Report, is_last: bool) -> None:
        self._board.post(deployment, replica, report, is_last)
        self._posted_at = time.monotonic()
        self._leaving = self._leaving or asyncio.create_task(self._leave_when_unused())

    async def read(self) -> Reading:
        await asyncio.sleep(self._started_at + 2 * REPORT_EVERY_S - time.monotonic())  # for all to report
        await self._list_actors()
        return self._board.read()

    async def claim_failure(self, deployment: str) -> bool:
        await self._list_actors()
        return self._board.claim_failure(deployment)

    async def _list_actors(self) -> None:
        """A replica's id is part of its actor's name."""
        actors = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        self._actor_names = " ".join(actor["name"] for actor in actors)

    async def _leave_when_unused(self) -> None:
        while time.monotonic() - self._posted_at < _UNUSED_S:
            await asyncio.sleep(_UNUSED_S / 4)
        ray.kill(ray.get_runtime_context().current_actor)
