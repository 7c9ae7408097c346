"""Keeps as many of a file's lines at a server as it takes, and yields each one's result once."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from typing import NamedTuple, Protocol

from stopline.app.batch.index import LineIndex
from stopline.app.batch.lines import Line
from stopline.app.batch.results import HttpReply, LineResult, answer_line, refuse_line
from stopline.app.graph.settings import Settings
from stopline.app.store.errors import QUOTA_EXCEEDED

MAX_OPEN_BYTES = 16 * 2**20  # of the bodies under way, unless one alone is larger
MAX_TRIES = 3  # on a server that is up: a line that ends an engine must not do so for ever
TICK_S = 0.5

_TOO_MANY = 429
_NO_USE_WAITING = (f'"{QUOTA_EXCEEDED}"'.encode(), b'"insufficient_quota"')  # codes of a 429
_PASSING = (408, 502, 503, 504)
_PAUSE_S, _MAX_PAUSE_S = 1.0, 60.0
_GROWTH = 0.25  # of the window, for each line that was not refused


class LineTarget(Protocol):
    """A server. What either method raises ends the run."""

    async def post(self, path: str, body: bytes) -> HttpReply:
        """A lost connection is a 502."""

    async def wait_until_ready(self) -> None: ...


def choose_max_open(models: Iterable[Settings]) -> int:
    """Enough that each group has its next batch waiting."""
    wanted = (
        min(
            2 * each.max_batch_size * (each.max_replicas or each.min_replicas or 1),
            each.max_open_requests // 3,
        )
        for each in models
    )
    return max([1, *wanted])


class _Attempt(NamedTuple):
    line: Line
    num_bytes: int
    reply: HttpReply


class LineRunner:
    """A refusal for lack of room narrows the window to what the server holds, and results widen it again."""

    def __init__(self, index: LineIndex, target: LineTarget, max_open: int) -> None:
        self._index = index
        self._target = target
        self._max_open = max_open
        self._window = float(max_open)
        self._next: deque[Line] = deque()
        self._is_all_taken = False
        self._open: set[asyncio.Task[_Attempt]] = set()
        self._num_open_bytes = 0
        self._ended: asyncio.Queue[asyncio.Task[_Attempt] | None] = asyncio.Queue()
        self._pause_s = 0.0  # before the next line
        self._waiting_for_server = asyncio.Lock()

    async def run(self) -> AsyncGenerator[LineResult | None, None]:
        """Also yields None every `TICK_S`. Closing it gives up the lines that are under way."""
        ticking = asyncio.create_task(self._tick())
        try:
            while True:
                while self._has_room() and (line := await self._take()):
                    if line.fault:
                        yield refuse_line(line, line.fault)
                    else:
                        self._start(line)
                if not self._open:
                    return
                if (ended := await self._ended.get()) is None:
                    yield None
                elif result := self._collect(ended):
                    yield result
        finally:
            ticking.cancel()
            for task in self._open:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._ended.put_nowait(None)

    def _has_room(self) -> bool:
        return len(self._open) + 1 <= self._window and self._num_open_bytes < MAX_OPEN_BYTES

    async def _take(self) -> Line | None:
        if not (self._next or self._is_all_taken):
            self._next.extend(await asyncio.to_thread(self._index.take))
            self._is_all_taken = not self._next
        return self._next.popleft() if self._next else None

    def _start(self, line: Line) -> None:
        body = line.body
        self._num_open_bytes += len(body)
        self._open.add(task := asyncio.create_task(self._send(line, body, self._pause_s)))
        self._pause_s = 0.0
        task.add_done_callback(self._ended.put_nowait)

    def _collect(self, task: asyncio.Task[_Attempt]) -> LineResult | None:
        self._open.remove(task)
        line, num_bytes, reply = task.result()
        self._num_open_bytes -= num_bytes
        if reply.status != _TOO_MANY or any(code in reply.body for code in _NO_USE_WAITING):
            self._window = min(self._window + _GROWTH, self._max_open)
            return answer_line(line, reply)
        self._next.appendleft(line)
        self._window = max(1, len(self._open))
        if not self._open:
            wanted_s = reply.headers.get("retry-after", "")
            self._pause_s = min(float(wanted_s), _MAX_PAUSE_S) if wanted_s.isdecimal() else _PAUSE_S
        return None

    async def _send(self, line: Line, body: bytes, pause_s: float) -> _Attempt:
        await asyncio.sleep(pause_s)
        for num_tries in range(1, MAX_TRIES + 1):
            reply = await self._target.post(line.url, body)
            if reply.status not in _PASSING or num_tries == MAX_TRIES:
                break
            await asyncio.sleep(_PAUSE_S * num_tries)
            async with self._waiting_for_server:
                await self._target.wait_until_ready()
        return _Attempt(line, len(body), reply)
