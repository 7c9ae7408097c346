"""A group's fetches on the virtual clock. Like real ones they wait for room, and hold it while they last."""

from collections.abc import Callable
from typing import NamedTuple

from stopline.app.simulation.clock import VirtualClock
from stopline.app.simulation.steps import Stepper
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.transfer.room import Reservation, Room
from stopline.deployments.messages.reports import GroupInfo


class Supplier(NamedTuple):
    """Another group."""

    num_tokens: int  # that it has offered
    # Calls back once it has computed all that it will lend, with the number of tokens that it then holds.
    ask: Callable[[Sequence, Callable[[int], None]], None]


class _Waiting(NamedTuple):
    sequence: Sequence
    supplier: Supplier
    hashes: list[bytes]
    gives_up_at: float


class VirtualFills:
    def __init__(self, stepper: Stepper, info: GroupInfo, clock: VirtualClock, max_wait_s: float) -> None:
        self._stepper, self._info, self._clock, self._max_wait_s = stepper, info, clock, max_wait_s
        self._size, self._room = stepper.scheduler.block_size, Room(stepper.scheduler)
        self._waiting: list[_Waiting] = []

    def add(self, sequence: Sequence, supplier: Supplier) -> None:
        """It is queued once its prompt has come."""
        hashes = self._stepper.scheduler.hash_prefix(sequence)[: supplier.num_tokens // self._size]
        if not self._try(fill := _Waiting(sequence, supplier, hashes, self._clock.now + self._max_wait_s)):
            self._waiting.append(fill)

    def retry(self) -> None:
        """Call it when a sequence has ended."""
        self._waiting = [fill for fill in self._waiting if not self._try(fill)]

    def _try(self, fill: _Waiting) -> bool:
        if self._room.make(fill.sequence, fill.hashes):
            self._fetch(fill)
        elif self._clock.now >= fill.gives_up_at:
            self._stepper.add(fill.sequence)
        else:
            return False
        return True

    def _fetch(self, fill: _Waiting) -> None:
        """Each chunk travels while the next is computed. Transfers do not slow each other, or any step."""
        info, clock, token_s = self._info, self._clock, self._info.fetch_token_s or 0
        asked_at, num_cached = clock.now, self._stepper.count_cached(fill.sequence)
        reservation = self._room.reserve(fill.hashes)

        def on_ready(num_tokens: int) -> None:
            num_sent = max(0, num_tokens - num_cached)
            num_last = min(num_sent, info.max_batch_tokens) if info.lends_prefixes else num_sent
            at_s = max(asked_at + num_sent * token_s, clock.now + num_last * token_s)
            clock.call_at(at_s, self._finish, fill, reservation, range(num_cached, num_tokens))

        fill.supplier.ask(fill.sequence, on_ready)

    def _finish(self, fill: _Waiting, reservation: Reservation, sent: range) -> None:
        sequence, lent = fill.sequence, set(fill.hashes[: sent.stop // self._size])
        self._room.publish(sequence, fill.hashes, [each for each in reservation.wanted if each.hash in lent])
        self._room.release(reservation)
        sequence.fetched = range(
            sent.start, min(sent.stop, len(sequence.token_ids) - 1) // BLOCK_SIZE * BLOCK_SIZE
        )
        self._stepper.add(sequence)
