"""A group's fetches on the virtual clock. Like real ones they wait their turn, and then hold their blocks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stopline.app.simulation.clock import VirtualClock
from stopline.app.simulation.steps import Stepper
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.transfer.room import Room
from stopline.deployments.messages.reports import GroupInfo


class Supplier(NamedTuple):
    """Another group."""

    num_tokens: int  # that it has offered
    # Calls back once it has computed all that it will lend, with the number of tokens that it then holds.
    ask: Callable[[Sequence, Callable[[int], None]], None]


class VirtualFills:
    def __init__(self, stepper: Stepper, info: GroupInfo, clock: VirtualClock) -> None:
        self._stepper, self._info, self._clock = stepper, info, clock
        self._size, self._room = stepper.scheduler.block_size, Room(stepper.scheduler)

    def add(self, sequence: Sequence, supplier: Supplier) -> None:
        """It is queued once its prompt has come."""
        self._stepper.add(sequence, partial(self._fetch, sequence, supplier))

    def _fetch(self, sequence: Sequence, supplier: Supplier) -> None:
        """Each chunk travels while the next is computed. Transfers do not slow each other, or any step."""
        info, clock, token_s = self._info, self._clock, self._info.fetch_token_s or 0
        asked_at, num_cached = clock.now, self._stepper.count_cached(sequence)
        hashes = self._stepper.scheduler.hash_prefix(sequence)[: supplier.num_tokens // self._size]
        reservation = self._room.reserve(hashes)
        assert reservation is not None  # there is room for the whole sequence, and no window

        def on_ready(num_tokens: int) -> None:
            num_sent = max(0, num_tokens - num_cached)
            num_last = min(num_sent, info.max_batch_tokens) if info.lends_prefixes else num_sent
            at_s = max(asked_at + num_sent * token_s, clock.now + num_last * token_s)
            clock.call_at(at_s, finish, num_tokens)

        def finish(num_tokens: int) -> None:
            lent = set(hashes[: num_tokens // self._size])
            self._room.publish(sequence, hashes, [each for each in reservation.wanted if each.hash in lent])
            self._room.release(reservation)
            end = min(num_tokens, len(sequence.token_ids) - 1) // BLOCK_SIZE * BLOCK_SIZE
            sequence.fetched = range(num_cached, end)
            self._stepper.add(sequence)

        supplier.ask(sequence, on_ready)
