"""Lets only a few requests begin in each pass of the event loop, with tenants taking turns.

The loop runs all that is ready in order of arrival. Left to that, a flood would stand before every open
stream's next token and before every other tenant's request, even if all of it were refused.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from stopline.app.api.http.errors import HttpError

STARTS_A_PASS = 4


class StartQueue:
    def __init__(self, get_limit: Callable[[], int]) -> None:
        """`get_limit` says how many of one tenant's requests may wait."""
        self._get_limit = get_limit
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # by tenant, in the order of their turns
        self._num_started = 0  # in this pass

    async def take_turn(self, tenant: str) -> None:
        if self._num_started < STARTS_A_PASS:
            self._count_start()
            return
        if len(self._waiting.get(tenant, ())) >= self._get_limit():
            raise HttpError(429, "too many requests are arriving at once (max_open_requests)")
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        await turn

    def _count_start(self) -> None:
        if not self._num_started:
            asyncio.get_running_loop().call_soon(self._begin_pass)
        self._num_started += 1

    def _begin_pass(self) -> None:
        self._num_started = 0
        while self._waiting and self._num_started < STARTS_A_PASS:
            turns = self._waiting.pop(tenant := next(iter(self._waiting)))
            if not (turn := turns.popleft()).cancelled():
                turn.set_result(None)
                self._count_start()
            if turns:
                self._waiting[tenant] = turns
