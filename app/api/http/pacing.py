"""Joins the events of a fast stream into fewer writes.

Each write crosses Serve's proxy, at a cost in CPU that an engine on the same cores pays for. Stops are still
checked at every token, and neither the start nor the end of a stream waits.
"""

import asyncio
import math

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_BURST = 4  # writes that may follow each other at once
_MAX_HELD_BYTES = 2**16  # a download gains nothing by waiting


def paced(app: ASGIApp, interval_s: float) -> ASGIApp:
    """`app`, writing each reply about once in `interval_s` at most."""

    async def paced_app(scope: Scope, receive: Receive, send: Send) -> None:
        pacer = _Pacer(send, interval_s)
        try:
            await app(scope, receive, pacer.send)
        finally:
            await pacer.close()

    return paced_app if interval_s else app


class _Pacer:
    def __init__(self, send: Send, interval_s: float) -> None:
        self._send, self._interval_s = send, interval_s
        self._loop = asyncio.get_running_loop()
        self._held = bytearray()
        self._due_at = -math.inf
        self._lock = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._late_write: asyncio.Task[None] | None = None

    async def send(self, message: Message) -> None:
        if message["type"] != "http.response.body":
            await self._send(message)
            return
        self._held += message.get("body", b"")
        if not message.get("more_body"):
            await self._write(is_last=True)
        elif self._loop.time() >= self._due_at or len(self._held) >= _MAX_HELD_BYTES:
            await self._write()
        elif self._timer is None:
            # Mostly the next event comes first, which saves the timer's wake-up.
            self._timer = self._loop.call_at(self._due_at + self._interval_s / 2, self._write_late)

    async def close(self) -> None:
        """Sends what a broken stream left, which ends with its error."""
        await self._write()
        if self._late_write:
            await self._late_write

    def _write_late(self) -> None:
        self._late_write = self._loop.create_task(self._write())

    async def _write(self, is_last: bool = False) -> None:
        async with self._lock:
            if self._timer:
                self._timer.cancel()
            body, self._held, self._timer = bytes(self._held), bytearray(), None
            if body or is_last:
                earliest = self._loop.time() - (_BURST - 1) * self._interval_s
                self._due_at = max(self._due_at, earliest) + self._interval_s
                await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
