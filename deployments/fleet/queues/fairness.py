"""Who goes next where there are too few places, and who gives way. Every queue on a request's way uses it.

Tenants come first: the next place goes to the one that holds the fewest, in turn among equals. So a priority
counts only against the same tenant's other requests. Among those of one priority, the request that holds the
fewest places goes first, and then the earliest. Places are given up in the opposite order.
"""

import asyncio
import contextlib
import itertools
import math
import time
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable
from typing import Generic, TypeVar

from stopline.deployments.messages import QueueKey
from stopline.deployments.messages.errors import ServingError

Item = TypeVar("Item", bound=Hashable)
_Rank = tuple[int, int, float, int]

# This often, a tenant's longest-waiting request becomes as urgent as any of its others, so that none starves.
PROMOTE_EVERY_S = 30.0


class _Request(Generic[Item]):
    def __init__(self, queue_key: QueueKey, number: int, now: float) -> None:
        self.queue_key = queue_key
        self.priority = queue_key.priority
        self.queued_at = now
        self.waiting: OrderedDict[Item, None] = OrderedDict()
        self.running: dict[Item, None] = {}  # oldest first
        self._number = number  # so that no two ranks are equal

    def rank(self) -> _Rank:
        return self.priority, len(self.running), self.queue_key.arrived_at, self._number


class _Tenant(Generic[Item]):
    """Its requests are kept sorted by rank. So `unlist` one before it changes, and `relist` it afterwards."""

    def __init__(self, now: float) -> None:
        self.requests: dict[QueueKey, _Request[Item]] = {}  # oldest first
        self.num_waiting = self.num_running = 0
        self._waiting: list[tuple[_Rank, _Request[Item]]] = []
        self._running: list[tuple[_Rank, _Request[Item]]] = []
        self._promoted_at = now
        self._waiting_since = math.inf  # no request that waits was queued earlier

    def unlist(self, request: _Request[Item]) -> None:
        place = (request.rank(),)
        if request.waiting:
            del self._waiting[bisect_left(self._waiting, place)]
            self.num_waiting -= len(request.waiting)
        if request.running:
            del self._running[bisect_left(self._running, place)]
            self.num_running -= len(request.running)

    def relist(self, request: _Request[Item]) -> None:
        entry = request.rank(), request
        if request.waiting:
            insort(self._waiting, entry)
            self.num_waiting += len(request.waiting)
            self._waiting_since = min(self._waiting_since, request.queued_at)
        if request.running:
            insort(self._running, entry)
            self.num_running += len(request.running)

    def first(self, now: float) -> _Request[Item]:
        if now - max(self._promoted_at, self._waiting_since) > PROMOTE_EVERY_S:
            self._promote(now)
        return self._waiting[0][1]

    def last(self) -> _Request[Item]:
        return self._running[-1][1]

    def _promote(self, now: float) -> None:
        oldest = next(request for request in self.requests.values() if request.waiting)
        self._waiting_since = oldest.queued_at
        if now - oldest.queued_at > PROMOTE_EVERY_S:
            self._promoted_at = now
            self.unlist(oldest)
            oldest.priority = min(request.priority for request in self.requests.values())
            self.relist(oldest)


class FairQueue(Generic[Item]):
    """Items that wait for a place or hold one. It orders them, and leaves counting places to its user."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._numbers = itertools.count()
        self._tenants: dict[str, _Tenant[Item]] = {}  # the one whose last turn is longest ago comes first
        self._requests: dict[Item, _Request[Item]] = {}
        self._returned: dict[Item, None] = {}

    def add(self, item: Item, queue_key: QueueKey, *, has_had_turn: bool = False) -> None:
        """One that has had its turn, and stepped out of the line for a moment, comes back to its head."""
        if has_had_turn:
            self._returned[item] = None
        if (tenant := self._tenants.get(queue_key.tenant)) is None:
            tenant = self._tenants[queue_key.tenant] = _Tenant(self._clock())
        if (request := tenant.requests.get(queue_key)) is None:
            request = tenant.requests[queue_key] = _Request(queue_key, next(self._numbers), self._clock())
        else:
            tenant.unlist(request)
        self._requests[item] = request
        request.waiting[item] = None
        tenant.relist(request)

    def start(self, item: Item) -> None:
        self._returned.pop(item, None)
        request = self._requests[item]
        name = request.queue_key.tenant
        tenant = self._tenants[name] = self._tenants.pop(name)
        tenant.unlist(request)
        request.running[item] = request.waiting.pop(item)
        tenant.relist(request)

    def set_aside(self, item: Item) -> None:
        """Has a running item wait again, at the head of its request's."""
        request = self._requests[item]
        tenant = self._tenants[request.queue_key.tenant]
        tenant.unlist(request)
        request.waiting[item] = request.running.pop(item)
        request.waiting.move_to_end(item, last=False)
        tenant.relist(request)

    def remove(self, item: Item) -> None:
        self._returned.pop(item, None)
        request = self._requests.pop(item)
        tenant = self._tenants[request.queue_key.tenant]
        tenant.unlist(request)
        del (request.running if item in request.running else request.waiting)[item]
        if request.waiting or request.running:
            tenant.relist(request)
        else:
            del tenant.requests[request.queue_key]
        if not tenant.requests:
            del self._tenants[request.queue_key.tenant]

    def first(self) -> Item | None:
        """The waiting item that is next."""
        if self._returned:
            return next(iter(self._returned))
        waiting = (tenant for tenant in self._tenants.values() if tenant.num_waiting)
        tenant = min(waiting, key=lambda each: each.num_running, default=None)
        return next(iter(tenant.first(self._clock()).waiting)) if tenant else None

    def last(self) -> Item:
        """The running item that is first to give way. There must be one."""
        return next(reversed(self._largest().last().running))

    def displaced_by(self, item: Item) -> Item | None:
        """The running item whose place this waiting one deserves. After the swap the reverse never holds."""
        request = self._requests[item]
        tenant = self._tenants[request.queue_key.tenant]
        if self._largest().num_running > tenant.num_running + 1:
            return self.last()
        if tenant.num_running:
            rival = tenant.last()
            if (rival.priority, len(rival.running)) > (request.priority, len(request.running) + 1):
                return next(reversed(rival.running))
        return None

    def count_running(self, beside: Item) -> int:
        """The places that this item's tenant holds."""
        return self._tenants[self._requests[beside].queue_key.tenant].num_running

    def _largest(self) -> _Tenant[Item]:
        return max(reversed(self._tenants.values()), key=lambda each: each.num_running)


class FairSemaphore:
    """A fair semaphore for work that cannot be set aside.

    One that would displace a holder is let in beside it, until its tenant holds twice the `capacity`.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._queue: FairQueue[asyncio.Future[None]] = FairQueue()
        self._waiting: set[asyncio.Future[None]] = set()
        self._num_inside = 0

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @contextlib.asynccontextmanager
    async def enter(self, queue_key: QueueKey) -> AsyncIterator[None]:
        """Raises an "overloaded" `ServingError` if it is turned away while it waits."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue.add(turn, queue_key)
        self._waiting.add(turn)
        try:
            self._let_in()
            await turn
            yield
        finally:
            self._num_inside -= turn not in self._waiting
            self._waiting.discard(turn)
            self._queue.remove(turn)
            self._let_in()

    def turn_away(self, reason: str) -> None:
        """Ends the wait of all who are not yet inside."""
        for turn in self._waiting:
            if not turn.done():
                turn.set_exception(ServingError("overloaded", reason))

    def _let_in(self) -> None:
        # One that is done while it waits is about to leave, and comes back here when it does.
        while self._waiting and (turn := self._queue.first()) and not turn.done() and self._has_room(turn):
            self._queue.start(turn)
            self._waiting.remove(turn)
            self._num_inside += 1
            turn.set_result(None)

    def _has_room(self, turn: asyncio.Future[None]) -> bool:
        if self._num_inside < self._capacity:
            return True
        return self._queue.count_running(turn) < 2 * self._capacity and bool(self._queue.displaced_by(turn))
