"""Does an ingress replica's background tasks, and takes over those whose replica has gone."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from stopline.app.store.client import NO_TENANT, Store
from stopline.app.store.errors import LEASE_LOST
from stopline.app.store.sql import tasks
from stopline.app.store.sql.tasks import Task
from stopline.deployments.messages.errors import ServingError

logger = logging.getLogger("ray.serve")

_TEND_EVERY_S = tasks.LEASE_S / 3
_SWEEP_EVERY_S = 60.0
_LEASES_AT_ONCE = 32  # so that the replicas share what a restart leaves

# It goes on from what the store has, begins each write with `tasks.hold`, and finishes with `tasks.end`.
# It may be cancelled at any point. If it raises, some replica tries again once the lease has run out.
Work = Callable[[Task], Awaitable[None]]


class Worker:
    def __init__(self, store: Store, list_models: Callable[[], Collection[str]] = tuple) -> None:
        self.store = store
        self.list_models = list_models
        self._work: dict[str, Work] = {}
        self._running: dict[Task, asyncio.Task[None]] = {}
        self._loops: list[asyncio.Task[None]] = []
        self.is_stopped = False

    def register(self, kind: str, work: Work) -> None:
        self._work[kind] = work

    def open(self) -> None:
        if self.store.is_on:
            loops = _repeat(self.tend, _TEND_EVERY_S), _repeat(self._sweep, _SWEEP_EVERY_S)
            self._loops = [asyncio.create_task(loop) for loop in loops]

    def start(self, task: Task, work: Work | None = None) -> None:
        """It inherits nothing from the request that asked for it."""
        if not self.is_stopped:
            doing = self._do(task, work or self._work[task.kind])
            self._running[task] = running = contextvars.Context().run(asyncio.create_task, doing)
            running.add_done_callback(lambda _: self._running.pop(task))

    def interrupt(self, task_id: str) -> None:
        """Spares this replica the wait to learn that a task has been ended."""
        for task, running in self._running.items():
            if task.id == task_id:
                running.cancel()

    async def tend(self) -> None:
        if held := dict(self._running):
            kept = await self.store.run(NO_TENANT, tasks.renew, list(held))
            for task, running in held.items():
                if task.id not in kept:
                    running.cancel()
        elif await self.store.is_unused():
            return
        kinds, models = list(self._work), self.list_models()
        for task in await self.store.run(NO_TENANT, tasks.acquire, kinds, models, _LEASES_AT_ONCE):
            logger.info("Taking over %s, as attempt %d.", task.id, task.attempt)
            self.interrupt(task.id)
            self.start(task)

    async def stop(self) -> None:
        """Hands its tasks back, for another replica or the next start."""
        self.is_stopped = True
        held, everything = list(self._running), [*self._loops, *self._running.values()]
        for each in everything:
            each.cancel()
        await asyncio.gather(*everything, return_exceptions=True)
        if held:
            with suppress(ServingError):
                await self.store.run(NO_TENANT, tasks.renew, held, for_s=0)

    async def _sweep(self) -> None:
        if not await self.store.is_unused():
            await self.store.sweep()

    async def _do(self, task: Task, work: Work) -> None:
        try:
            await work(task)
        except ServingError as error:
            if error.failure.code != LEASE_LOST:
                logger.warning("%s is put off, since %s", task.id, error)
        except Exception:
            logger.exception("%s failed, and will be tried again.", task.id)


async def _repeat(chore: Callable[[], Awaitable[None]], every_s: float) -> None:
    while True:
        due_at = time.monotonic() + every_s
        try:
            await chore()
        except ServingError:
            pass  # the storage has logged its cause
        except Exception:
            logger.exception("The store's upkeep failed.")
        await asyncio.sleep(due_at - time.monotonic())
