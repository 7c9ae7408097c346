"""What a sequence holds beside its blocks: the blocks of layers with a window, and recurrent state.

Both are found again by the hashes of the sequence's blocks, so a prefix is reused up to the last point from
which every pool can resume.
"""

from dataclasses import dataclass
from typing import Protocol

from stopline.deployments.engine.scheduling.batch import NO_STATE, Capacity
from stopline.deployments.engine.scheduling.block_pool import BlockPool
from stopline.deployments.engine.scheduling.sequence import Sequence

# A snapshot of the state costs a step and a slot, so it must save at least this many blocks.
_MIN_SNAPSHOT_BLOCKS = 4


class SidePool(Protocol):
    def can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        """Whether it has what a sequence needs that skips its first blocks."""

    def can_admit(self, sequence: Sequence, num_blocks: int) -> bool:
        """Whether it has room for a sequence that resumes there."""

    def admit(self, sequence: Sequence, num_blocks: int, num_known: int) -> None:
        """`num_known` blocks, which may be more than are skipped, were seen in an earlier sequence."""

    def limit(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could reach `end` must stop."""

    def has_room(self, sequence: Sequence, end: int) -> bool:
        """For a chunk that reaches `end`."""

    def take(self, sequence: Sequence, end: int) -> None:
        """Takes that room, and notes it in the sequence."""

    def publish(self, sequence: Sequence, places: range) -> None:
        """The chunk that was just planned completes the blocks at these places."""

    def settle(self, sequence: Sequence) -> None:
        """Frees what the sequence no longer needs, now that its chunk has run."""

    def release(self, sequence: Sequence) -> None: ...

    def check_integrity(self, running: list[Sequence]) -> None: ...


def make_side_pools(capacity: Capacity, max_batch_tokens: int, prefix_caching: bool) -> list[SidePool]:
    pools: list[SidePool] = [
        WindowPool(window, num_blocks, capacity.block_size, max_batch_tokens)
        for window, num_blocks in capacity.window_blocks.items()
    ]
    if capacity.num_states:
        pools.append(StatePool(capacity, prefix_caching))
    return pools


class WindowPool:
    """A sequence takes these blocks a step at a time, and frees each when the window has passed it."""

    def __init__(self, window: int, num_blocks: int, block_size: int, max_batch_tokens: int) -> None:
        self.window = window
        self.pool = BlockPool(num_blocks)
        self._block_size = block_size
        self._max_batch_tokens = max_batch_tokens
        self._first_held: dict[int, int] = {}  # a place in each sequence's table

    def can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        places = range(self._first_seen(num_blocks * self._block_size), num_blocks)
        return len(self.pool.find_prefix(sequence.block_hashes[i] for i in reversed(places))) == len(places)

    def can_admit(self, sequence: Sequence, num_blocks: int) -> bool:
        shared = self._find_window(sequence, num_blocks)
        num_wanted = self._count_blocks(len(sequence.token_ids)) - num_blocks + len(shared)
        most = self._count_blocks(self.window) + self._count_blocks(self._max_batch_tokens) + 1
        return self.pool.can_take(min(num_wanted, most) - len(shared), shared)

    def admit(self, sequence: Sequence, num_blocks: int, num_known: int) -> None:
        shared = self._find_window(sequence, num_blocks)
        self.pool.share(shared)
        first = self._first_held[sequence.id] = num_blocks - len(shared)
        sequence.window_blocks[self.window] = [0] * first + shared

    def limit(self, sequence: Sequence, end: int) -> int:
        return end

    def settle(self, sequence: Sequence) -> None:
        table, first = sequence.window_blocks[self.window], self._first_seen(sequence.num_computed)
        for place in range(self._first_held[sequence.id], first):
            self.pool.release([table[place]])
            table[place] = 0
        self._first_held[sequence.id] = first

    def has_room(self, sequence: Sequence, end: int) -> bool:
        return self.pool.can_take(self._count_blocks(end) - len(sequence.window_blocks[self.window]))

    def take(self, sequence: Sequence, end: int) -> None:
        table = sequence.window_blocks[self.window]
        table += [self.pool.take() for _ in range(len(table), self._count_blocks(end))]

    def publish(self, sequence: Sequence, places: range) -> None:
        for place in range(max(places.start, self._first_held[sequence.id]), places.stop):
            self.pool.publish(sequence.window_blocks[self.window][place], sequence.block_hashes[place])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_blocks.pop(self.window)[self._first_held.pop(sequence.id) :])

    def check_integrity(self, running: list[Sequence]) -> None:
        assert len(self._first_held) == len(running)
        self.pool.check_integrity(
            each.window_blocks[self.window][self._first_held[each.id] :] for each in running
        )

    def _find_window(self, sequence: Sequence, num_blocks: int) -> list[int]:
        first = self._first_seen(num_blocks * self._block_size)
        return self.pool.find_prefix(sequence.block_hashes[first:num_blocks])

    def _first_seen(self, position: int) -> int:
        return max(0, position - self.window + 1) // self._block_size

    def _count_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)


@dataclass(slots=True)
class _Holding:
    stops: list[int]  # positions at which to leave a snapshot
    slots: list[int]  # the last has the newest state; one before it is a snapshot that a step is reading
    is_private: bool = False  # whether the newest may be overwritten


class StatePool:
    """A slot for each sequence. State cannot be wound back, so a prefix is reused only from a snapshot.

    A prompt leaves one near its end, for its other choices and the next turn, and one where it parts from
    an earlier prompt. Nothing is copied: the sequence publishes its slot and writes on in another.
    """

    def __init__(self, capacity: Capacity, takes_snapshots: bool) -> None:
        self._pool = BlockPool(capacity.num_states)
        self._block_size = capacity.block_size
        self._max_resumed_tokens = capacity.max_resumed_tokens
        self._takes_snapshots = takes_snapshots
        self._holdings: dict[int, _Holding] = {}
        # The snapshots that the step being planned writes. Each one's sequence will need another slot.
        self._unwritten: set[int] = set()

    def can_resume(self, sequence: Sequence, num_blocks: int) -> bool:
        return not num_blocks or bool(self._find_snapshot(sequence, num_blocks))

    def can_admit(self, sequence: Sequence, num_blocks: int) -> bool:
        snapshot = self._find_snapshot(sequence, num_blocks)
        return self._unwritten.isdisjoint(snapshot) and self._pool.can_take(
            1 + len(self._unwritten), snapshot
        )

    def admit(self, sequence: Sequence, num_blocks: int, num_known: int) -> None:
        snapshot = self._find_snapshot(sequence, num_blocks)
        self._pool.share(snapshot)
        stops = []
        if self._takes_snapshots and self._pool.can_take(2 + len(self._unwritten)):
            # A block short of the end, since the next turn often rewrites a prompt's last few tokens.
            for stop in sorted((num_known, sequence.first_logits_position // self._block_size - 1)):
                if stop - num_blocks >= _MIN_SNAPSHOT_BLOCKS:
                    stops.append(stop * self._block_size)
                    num_blocks = stop
        self._holdings[sequence.id] = _Holding(stops, snapshot)

    def limit(self, sequence: Sequence, end: int) -> int:
        if sequence.num_computed and self._max_resumed_tokens:
            end = min(end, sequence.num_computed + self._max_resumed_tokens)
        return min([end, *self._holdings[sequence.id].stops])

    def settle(self, sequence: Sequence) -> None:
        holding = self._holdings[sequence.id]
        self._unwritten.difference_update(holding.slots)
        self._pool.release(holding.slots[:-1])
        del holding.slots[:-1]
        sequence.state = (holding.slots[0], holding.slots[0])

    def has_room(self, sequence: Sequence, end: int) -> bool:
        return self._holdings[sequence.id].is_private or self._pool.can_take(1)

    def take(self, sequence: Sequence, end: int) -> None:
        holding = self._holdings[sequence.id]
        if not holding.is_private:
            source = holding.slots[-1] if holding.slots else NO_STATE
            holding.slots.append(self._pool.take())
            holding.is_private = True
            sequence.state = (source, holding.slots[-1])

    def publish(self, sequence: Sequence, places: range) -> None:
        holding = self._holdings[sequence.id]
        if holding.stops and holding.stops[0] == places.stop * self._block_size:
            del holding.stops[0]
            self._pool.publish(holding.slots[-1], sequence.block_hashes[places.stop - 1])
            self._unwritten.add(holding.slots[-1])
            holding.is_private = False

    def release(self, sequence: Sequence) -> None:
        slots = self._holdings.pop(sequence.id).slots
        self._unwritten.difference_update(slots)
        self._pool.release(slots)

    def check_integrity(self, running: list[Sequence]) -> None:
        assert len(self._holdings) == len(running)
        self._pool.check_integrity(self._holdings[each.id].slots for each in running)

    def _find_snapshot(self, sequence: Sequence, num_blocks: int) -> list[int]:
        return self._pool.find_prefix(sequence.block_hashes[max(0, num_blocks - 1) : num_blocks])
