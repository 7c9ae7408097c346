"""Brings a sequence's prefix into the cache before the sequence runs.

A fill takes the sequence's turn in the scheduler's queue, so it waits for room, and others give way to it,
just as the sequence would have it. With no room to fetch a prompt there would be none to compute it either.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.transfer.ledger import BlockLedger
from stopline.deployments.engine.transfer.pace import Pace
from stopline.deployments.engine.transfer.pull import Pulled
from stopline.deployments.engine.transfer.rank import BlockCommand, PollPulls, RankBlocks, StartPull, StopPull
from stopline.deployments.engine.transfer.room import Reservation, Room
from stopline.deployments.engine.transfer.wire import Lender

_POLL_S = 0.003
_RECALL_PATIENCE_S = 5.0
_MAX_PULLS = 16  # each has a thread and a few MiB on every rank

_decode_lender = msgspec.msgpack.Decoder(Lender).decode


@dataclass(eq=False)
class _Fill:
    sequence: Sequence  # the first that wanted it
    hashes: list[bytes]
    num_held: int  # of those, before it
    first: bytes  # that was missing; or the last, if only a window's blocks were
    lender: Lender | None
    deadline: float
    reservation: Reservation
    number: int
    task: "asyncio.Task[None]" = None  # type: ignore[assignment]
    num_users: int = 0
    has_begun: bool = False
    has_gained: bool = False
    fetched: range = range(0)  # of the hashes


class Fills:
    def __init__(
        self,
        scheduler: Scheduler,
        blocks: RankBlocks,
        command: Callable[[BlockCommand], Any],
        ledger: BlockLedger,
        pace: Pace,
        max_patience_s: float,
        wake: Callable[[], None],
    ) -> None:
        """`wake` tells the backend that the scheduler has work."""
        self._scheduler, self._blocks, self._command = scheduler, blocks, command
        self._ledger, self._pace, self._max_patience_s = ledger, pace, max_patience_s
        self._wake = wake
        self._pools, self._room = scheduler.pools, Room(scheduler)
        self._numbers = itertools.count()
        self._fills: dict[bytes, _Fill] = {}  # by the first hash that each lacks
        self._pulls: set[int] = set()
        self._done: set[int] = set()
        self._polled_at = 0.0

    async def make_way(self) -> None:
        """Await it before a step. While fills hold the blocks that the queue needs, steps would only spin."""
        if self._pulls and not self._scheduler.stats().running:
            await asyncio.sleep(_POLL_S)

    def would_help(self, sequence: Sequence) -> bool:
        if sequence.request.loan is None and not self._blocks.inventory.uses_host:
            return False
        return self._room.lacks_any(self._find_reach(sequence, self._find_lender(sequence)))

    async def fill(self, sequence: Sequence) -> None:
        """Never fails. Sequences that lack the same blocks, as a request's choices do, share one fill."""
        lender, loan = self._find_lender(sequence), sequence.request.loan
        hashes = self._find_reach(sequence, lender)
        patience_s = min(loan.patience_s if loan and lender else _RECALL_PATIENCE_S, self._max_patience_s)
        used: list[_Fill] = []
        try:
            while self._room.lacks_any(hashes):
                await self._take_turn(
                    sequence, partial(self._join, used, sequence, hashes, lender, patience_s)
                )
                if not used:
                    return
                [fill], size = used, self._scheduler.block_size
                await asyncio.wait([fill.task], timeout=None if fill.sequence is sequence else patience_s)
                if fill.sequence is sequence:
                    sequence.fetched = range(fill.fetched.start * size, fill.fetched.stop * size)
                # Another's fill may have been of only the start of this prefix.
                if fill.hashes[-1] == hashes[-1] or not fill.has_gained:
                    return
                self._leave(used.pop())  # or two could each wait for the room that the other holds
        finally:
            for fill in used:
                self._leave(fill)

    def close(self) -> None:
        """No command follows."""
        self._pulls.clear()
        for fill in self._fills.values():
            fill.task.cancel()

    async def _take_turn(self, sequence: Sequence, action: Callable[[], None]) -> None:
        """The scheduler calls `action` itself, before anything else can take the room."""
        is_done = asyncio.Event()

        def on_turn() -> None:
            action()
            is_done.set()

        self._scheduler.add(sequence, on_turn)
        self._wake()
        try:
            await is_done.wait()
        finally:
            self._scheduler.remove(sequence.id)

    def _join(
        self,
        used: list[_Fill],
        sequence: Sequence,
        hashes: list[bytes],
        lender: Lender | None,
        patience_s: float,
    ) -> None:
        """Adds to `used` the fill that is under way for its first missing block, or else a new one."""
        num_held = len(self._pools[0].find_prefix(hashes))
        first = hashes[min(num_held, len(hashes) - 1)]
        if first not in self._fills:
            if not (self._room.lacks_any(hashes) and (reservation := self._room.reserve(hashes))):
                return
            deadline, number = time.monotonic() + patience_s, next(self._numbers)
            self._fills[first] = fill = _Fill(
                sequence, hashes, num_held, first, lender, deadline, reservation, number
            )
            fill.task = asyncio.create_task(self._see_through(fill))
            self._begin(fill)
        self._fills[first].num_users += 1
        used.append(self._fills[first])

    def _leave(self, fill: _Fill) -> None:
        fill.num_users -= 1
        if not fill.num_users:
            fill.task.cancel()
            self._end(fill)
            # No sooner, or a step might evict its blocks before the sequence is queued.
            asyncio.get_running_loop().call_soon(self._room.release, fill.reservation)

    def _find_lender(self, sequence: Sequence) -> Lender | None:
        if (loan := sequence.request.loan) is None or (own := self._blocks.lender) is None:
            return None
        try:
            lender = _decode_lender(loan.terms)
        except msgspec.DecodeError:  # from a group that runs another version
            return None
        return lender if lender.kind == own.kind and lender != own else None

    def _find_reach(self, sequence: Sequence, lender: Lender | None) -> list[bytes]:
        """The hashes of as many of its blocks as may be had."""
        hashes, loan = self._scheduler.hash_prefix(sequence), sequence.request.loan
        count = loan.num_tokens // self._scheduler.block_size if loan and lender else 0
        is_on_host = self._blocks.inventory.is_on_host
        while count < len(hashes) and (self._pools[0].holds(hashes[count]) or is_on_host((0, hashes[count]))):
            count += 1
        return hashes[:count]

    def _begin(self, fill: _Fill) -> None:
        if not fill.has_begun and len(self._pulls) < _MAX_PULLS:
            fill.has_begun = True
            self._pulls.add(fill.number)
            evicted, wanted = self._ledger.take_evicted(), fill.reservation.wanted
            patience_s = fill.deadline - time.monotonic()
            self._command(StartPull(fill.number, evicted, wanted, fill.lender, fill.hashes[-1], patience_s))

    async def _see_through(self, fill: _Fill) -> None:
        while not self._is_done(fill.number) and time.monotonic() < fill.deadline:
            self._begin(fill)
            await asyncio.sleep(_POLL_S)
        self._end(fill)

    def _is_done(self, number: int) -> bool:
        """One poll of the ranks serves every fill."""
        if time.monotonic() >= self._polled_at + _POLL_S:
            self._done, self._polled_at = self._command(PollPulls()), time.monotonic()
        return number in self._done

    def _end(self, fill: _Fill) -> None:
        """Publishes the blocks that every rank has written. A second call does nothing."""
        if self._fills.get(fill.first) is fill:
            del self._fills[fill.first]
        if fill.number not in self._pulls:
            return
        self._pulls.remove(fill.number)
        ranks: list[Pulled] = self._command(StopPull(fill.number))
        written = set.intersection(*({*each.recalled, *each.fetched} for each in ranks))
        wanted = [each for each in fill.reservation.wanted if (each.pool, each.block) in written]
        self._room.publish(fill.sequence, fill.hashes, wanted)
        num_fetched = sum(pool == 0 for pool, _ in written.intersection(ranks[0].fetched))
        fetch_s = max(each.fetch_s for each in ranks)
        self._pace.add(num_fetched * self._scheduler.block_size, fetch_s, time.monotonic())
        num_after = len(self._pools[0].find_prefix(fill.hashes))
        fill.fetched = range(max(fill.num_held, num_after - num_fetched), num_after)
        fill.has_gained = num_after > fill.num_held
