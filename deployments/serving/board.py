"""The one actor for each application that holds every replica's metrics.

Ray's own agents also export them, but under load those leave series out for minutes and do not say so.
"""

import asyncio
import time
from typing import Any

import ray

from stopline.deployments.serving.readings import Board, Reading, Report

REPORT_EVERY_S = 1.0
_UNUSED_S = 60.0


def find_board(application: str) -> Any:
    """Starts it if need be. It lives on the head node, which no autoscaler takes away."""
    return _BoardActor.options(  # type: ignore[attr-defined]
        name=f"metrics of {application}",
        namespace="stopline",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources={"node:__internal_head__": 0.001},
    ).remote()


@ray.remote
class _BoardActor:
    def __init__(self) -> None:
        self._actor_names = ""
        self._board = Board(lambda replica: replica in self._actor_names)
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
