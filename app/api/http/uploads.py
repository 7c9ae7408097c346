"""Requests whose bodies are on their way: each is admitted first, has a deadline, and draws on one budget.

Serve takes in a body whether or not it is read. So no upload is made to wait: only a reply stops its bytes.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.keys import CALLER
from stopline.app.graph.settings import Settings

# Holds a place among the caller's open requests, or raises. It calls back once a model takes the request.
Reserve = Callable[[Callable[[], None]], AbstractAsyncContextManager[None]]


def reserve_nothing(on_taken: Callable[[], None]) -> AbstractAsyncContextManager[None]:
    return nullcontext()


class Uploads:
    """One replica's."""

    def __init__(self, settings: Settings, reserve: Reserve) -> None:
        self.reserve = reserve
        self._sizes: dict[Upload, int] = {}
        self._by_tenant: Counter[str] = Counter()
        self._total = 0
        self.reconfigure(settings)

    def reconfigure(self, settings: Settings) -> None:
        self.timeout_s = settings.body_timeout_s
        self._budget = max(settings.max_upload_memory, settings.max_body_size)
        # Even an empty one takes a place in Serve's queue, so the budget bounds their number too.
        self._least_bytes = self._budget // sum(each.max_open_requests for each in settings.entries())

    def hold(self, upload: "Upload", num_bytes: int) -> None:
        """Makes room by ending others, or raises if this is the one to end."""
        self._resize(upload, max(num_bytes, self._least_bytes))
        while self._total > self._budget:
            loser = self._choose_loser()
            self.release(loser)
            error = HttpError(429, "too many bodies are arriving at once (max_upload_memory); retry in 1 s")
            if loser is upload:
                raise error
            loser.abort(error)

    def release(self, upload: "Upload") -> None:
        if upload in self._sizes:
            self._resize(upload, 0)
            del self._sizes[upload]

    def _resize(self, upload: "Upload", size: int) -> None:
        growth = size - self._sizes.get(upload, 0)
        self._sizes[upload] = size
        self._by_tenant[upload.tenant] += growth
        self._total += growth

    def _choose_loser(self) -> "Upload":
        """Of the tenant that holds most, the one that has held most for longest: a stalled or slow one.

        Whole ones go last. Or in a flood each would be ended just as its turn to be parsed came.
        """
        now = time.monotonic()

        def rank(upload: Upload) -> tuple[int, bool, float]:
            held = self._sizes[upload] * (now - upload.began_at)
            return self._by_tenant[upload.tenant], upload.is_arriving, held

        return max(self._sizes, key=rank)


class Upload(AsyncExitStack):
    """One request's. It holds its bytes and its place until a model takes the request, or it is closed."""

    def __init__(self, uploads: Uploads) -> None:
        super().__init__()
        self._uploads = uploads
        self._reader: asyncio.Task[object] | None = None
        self.tenant = ""
        self.is_arriving = True
        self.began_at = time.monotonic()
        self.failure: HttpError | None = None  # why its task was cancelled

    @asynccontextmanager
    async def arriving(self) -> AsyncIterator[None]:
        self.tenant = CALLER.get().identify().name
        self.callback(self._release)
        await self.enter_async_context(self._uploads.reserve(self._release))
        self._reader = asyncio.current_task()
        self.hold(0)
        self._deadline = asyncio.get_running_loop().call_later(self._uploads.timeout_s, self._time_out)
        try:
            yield
        finally:
            self.is_arriving = False
            self._deadline.cancel()

    def start_over(self) -> None:
        """While `arriving`, for a body that is passed on in parts: the next has its own time and room."""
        self._deadline.cancel()
        self._deadline = asyncio.get_running_loop().call_later(self._uploads.timeout_s, self._time_out)
        self.began_at = time.monotonic()
        self.hold(0)

    def hold(self, num_bytes: int) -> None:
        """The body's size so far."""
        self._uploads.hold(self, num_bytes)

    def abort(self, failure: HttpError) -> None:
        if self._reader is not None:
            self.failure = failure
            self._reader.cancel()

    def _time_out(self) -> None:
        message = f"the body did not arrive in {self._uploads.timeout_s:g} s (body_timeout_s)"
        self.abort(HttpError(408, message, headers={"Connection": "close"}))

    def _release(self) -> None:
        self._uploads.release(self)
        self._reader = None
