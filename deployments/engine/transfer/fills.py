"""Brings a sequence's prefix into the cache before the sequence is queued."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.transfer.ledger import BlockLedger
from stopline.deployments.engine.transfer.pace import Pace
from stopline.deployments.engine.transfer.pull import Pulled, Wanted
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
    lender: Lender | None
    deadline: float
    task: "asyncio.Task[range]" = None  # type: ignore[assignment]  # gives the places that it fetched
    num_users: int = 0
    reservation: Reservation | None = None


class Fills:
    def __init__(
        self,
        scheduler: Scheduler,
        blocks: RankBlocks,
        command: Callable[[BlockCommand], Any],
        ledger: BlockLedger,
        pace: Pace,
        max_patience_s: float,
    ) -> None:
        self._scheduler, self._blocks, self._command = scheduler, blocks, command
        self._ledger, self._pace, self._max_patience_s = ledger, pace, max_patience_s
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
        deadline, num_held = time.monotonic() + patience_s, -1
        while hashes and num_held < (num_held := len(self._pools[0].find_prefix(hashes))):
            first = hashes[min(num_held, len(hashes) - 1)]
            if (other := self._fills.get(first)) is None:
                self._fills[first] = own = _Fill(sequence, hashes, lender, deadline)
                own.task = asyncio.create_task(self._run(own))
                places, size = await self._join(first, own), self._scheduler.block_size
                sequence.fetched = range(places.start * size, places.stop * size)
                return
            is_same = other.hashes[-1] == hashes[-1]
            await self._join(first, other, None if is_same else deadline - time.monotonic())
            if is_same:
                return

    def close(self) -> None:
        """No command follows."""
        self._pulls.clear()
        for fill in self._fills.values():
            fill.task.cancel()

    async def _join(self, first: bytes, fill: _Fill, timeout_s: float | None = None) -> range:
        fill.num_users += 1
        try:
            await asyncio.wait([fill.task], timeout=timeout_s)
            return fill.task.result() if fill.task.done() else range(0)
        finally:
            fill.num_users -= 1
            if (fill.task.done() or not fill.num_users) and self._fills.get(first) is fill:
                del self._fills[first]
                fill.task.cancel()
            if not fill.num_users:  # no sooner, or a step might evict them before the sequence is queued
                fill.task.add_done_callback(lambda _: self._release(fill))

    def _release(self, fill: _Fill) -> None:
        if fill.reservation:
            self._room.release(fill.reservation)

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

    async def _wait_for_room(self, fill: _Fill) -> bool:
        """That time is not the lender's, so it does not count towards the deadline."""
        began_at, patience_s = time.monotonic(), fill.deadline - time.monotonic()
        while len(self._pulls) >= _MAX_PULLS or not self._room.make(fill.sequence, fill.hashes):
            can_wait = self._room.is_worth_waiting(fill.sequence)
            if time.monotonic() - began_at >= (self._max_patience_s if can_wait else patience_s):
                return False
            await asyncio.sleep(10 * _POLL_S)
        fill.deadline = time.monotonic() + patience_s
        return True

    async def _run(self, fill: _Fill) -> range:
        if not await self._wait_for_room(fill):
            return range(0)
        hashes = fill.hashes
        num_before = len(self._pools[0].find_prefix(hashes))
        fill.reservation = self._room.reserve(hashes)
        wanted = fill.reservation.wanted
        self._pulls.add(number := next(self._numbers))
        evicted, patience_s = self._ledger.take_evicted(), fill.deadline - time.monotonic()
        self._command(StartPull(number, evicted, wanted, fill.lender, hashes[-1], patience_s))
        try:
            while not self._is_done(number) and time.monotonic() < fill.deadline:
                await asyncio.sleep(_POLL_S)
        finally:
            num_fetched = self._finish(number, fill, wanted) if number in self._pulls else 0
        num_after = len(self._pools[0].find_prefix(hashes))
        return range(max(num_before, num_after - num_fetched), num_after)

    def _is_done(self, number: int) -> bool:
        """One poll of the ranks serves every fill."""
        if time.monotonic() >= self._polled_at + _POLL_S:
            self._done, self._polled_at = self._command(PollPulls()), time.monotonic()
        return number in self._done

    def _finish(self, number: int, fill: _Fill, wanted: list[Wanted]) -> int:
        """Publishes the blocks that every rank has written, and says how many the lender gave."""
        self._pulls.remove(number)
        ranks: list[Pulled] = self._command(StopPull(number))
        written = set.intersection(*({*each.recalled, *each.fetched} for each in ranks))
        self._room.publish(
            fill.sequence, fill.hashes, [each for each in wanted if (each.pool, each.block) in written]
        )
        num_fetched = sum(pool == 0 for pool, _ in written.intersection(ranks[0].fetched))
        fetch_s = max(each.fetch_s for each in ranks)
        self._pace.add(num_fetched * self._scheduler.block_size, fetch_s, time.monotonic())
        return num_fetched
