"""Writes background responses' events to the store, and streams them from there."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.responses import EventStream, event
from stopline.app.api.openai.responses.reply import error_event
from stopline.app.store.sql import background
from stopline.app.store.sql.tasks import Task
from stopline.app.store.waiting import within
from stopline.app.store.worker import Worker

_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.05, 1.0  # for events that another replica writes
_CALLS_AT_ONCE = 2  # however many streams there are, other requests find the store's queue short
_END = b"\n\n"


class EventLog:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._news: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    async def write(self, work: Callable[..., None], task: Task, *arguments: Any) -> None:
        async with self._turns:
            await self._worker.store.run(task.tenant, work, task, *arguments)
        self.notify(task.id)

    def notify(self, response_id: str) -> None:
        if news := self._news.pop(response_id, None):
            news.set()

    def stream(self, tenant: str, response_id: str, after: int = -1) -> EventStream:
        """An error here is this connection's alone, so its event has no number."""
        return EventStream(
            self._follow(tenant, response_id, after), lambda error: event(error_event(error), "error")
        )

    async def _follow(self, tenant: str, response_id: str, after: int) -> AsyncGenerator[bytes, None]:
        poll_s = _SHORTEST_POLL_S
        while True:
            news = self._news.setdefault(response_id, asyncio.Event())
            async with self._turns:
                entries, is_last = await self._worker.store.run(
                    tenant, background.read_log, response_id, after
                )
            if entries:
                first, *rest = entries
                unseen = first.events.split(_END)[-(first.last_number - after) - 1 :]
                yield b"".join([_END.join(unseen), *(each.events for each in rest)])
                after, poll_s = entries[-1].last_number, _SHORTEST_POLL_S
            else:
                yield b""  # which lets the status go out
                poll_s = min(2 * poll_s, _LONGEST_POLL_S)
            if is_last:
                return
            if self._worker.is_stopped:
                raise HttpError(503, f"this replica is stopping; stream again with starting_after={after}")
            with suppress(asyncio.TimeoutError):
                await within(poll_s, news.wait())
