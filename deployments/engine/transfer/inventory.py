"""Which blocks a rank can give, by their hashes: those in its cache, and those it has put in main memory."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from stopline.deployments.engine.transfer.rows import BlockMemory, Rows, count_row_bytes

Key = tuple[int, bytes]  # a pool and a hash
Item = TypeVar("Item")

_PIECE_BYTES = 2**23  # bounds what a copy takes beside a cache that nearly fills the device
_PIECE_BLOCKS = 512


@dataclass(slots=True, eq=False)
class _Entry:
    block: int


class Inventory:
    """The rank's main thread changes it, and any thread may `find` and `read`."""

    def __init__(self, memory: BlockMemory, host_bytes: int) -> None:
        self.memory = memory
        self.row_bytes = {pool: count_row_bytes(parts) for pool, parts in memory.layout.items()}
        self._entries: dict[Key, _Entry] = {}
        self._goals: frozenset[bytes] = frozenset()
        self._changed = threading.Condition()
        self._host: OrderedDict[Key, Rows] = OrderedDict()  # least recently used first
        self.uses_host, self._free_host_bytes = bool(host_bytes), host_bytes

    def split(self, pool: int, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
        """Into as many blocks as are copied at once."""
        size = max(1, min(_PIECE_BLOCKS, _PIECE_BYTES // max(1, self.row_bytes[pool])))
        return (items[start : start + size] for start in range(0, len(items), size))

    def store(self, blocks: Iterable[tuple[int, bytes, int]]) -> None:
        """These have been computed, or on a device queued to be."""
        with self._changed:
            self._entries.update(((pool, block_hash), _Entry(block)) for pool, block_hash, block in blocks)
            self._changed.notify_all()

    def aim(self, goals: Iterable[bytes]) -> None:
        """The last hashes of the prefixes that are being computed for other groups."""
        with self._changed:
            self._goals = frozenset(goals)
            self._changed.notify_all()

    def evict(self, keys: Iterable[Key]) -> None:
        """Call it before their blocks are written again."""
        leaving: defaultdict[int, list[tuple[Key, int]]] = defaultdict(list)
        for key in keys:
            block = self._entries.pop(key).block
            if self.uses_host and self.recall(key) is None:
                leaving[key[0]].append((key, block))
        for pool, pairs in leaving.items():
            for piece in self.split(pool, pairs):
                rows = self.memory.read(pool, [block for _, block in piece])
                for (key, _), row in zip(piece, rows, strict=True):
                    self._keep(key, row.copy())

    def is_on_host(self, key: Key) -> bool:
        return key in self._host

    def recall(self, key: Key) -> Rows | None:
        """Its row in main memory, which counts as a use."""
        if key in self._host:
            self._host.move_to_end(key)
        return self._host.get(key)

    def wait(self, pool: int, hashes: list[bytes], goal: bytes, timeout_s: float) -> None:
        def is_settled() -> bool:
            return goal not in self._goals or all((pool, each) in self._entries for each in reversed(hashes))

        with self._changed:
            self._changed.wait_for(is_settled, timeout_s)

    def read(self, pool: int, hashes: list[bytes]) -> tuple[list[int], Rows]:
        """The places of those that it has, and their rows. It takes no lock, so that no step waits for it."""
        keys = [(pool, each) for each in hashes]
        entries = {place: entry for place, key in enumerate(keys) if (entry := self._entries.get(key))}
        rows = self.memory.read(pool, [entry.block for entry in entries.values()])
        # A block that was evicted meanwhile may be half written.
        found = {
            place: row
            for (place, entry), row in zip(entries.items(), rows, strict=True)
            if self._entries.get(keys[place]) is entry
        }
        if len(found) == len(keys):
            return list(found), rows
        for place, key in enumerate(keys):
            if place not in found and (row := self._host.get(key)) is not None:
                found[place] = row
        return list(found), np.stack(list(found.values())) if found else rows[:0]

    def _keep(self, key: Key, row: Rows) -> None:
        self._host[key] = row
        self._free_host_bytes -= _count_host_bytes(row)
        while self._free_host_bytes < 0:
            self._free_host_bytes += _count_host_bytes(self._host.popitem(last=False)[1])


def _count_host_bytes(row: Rows) -> int:
    """Its books take some too, which bounds the rows of a pool that has no layers."""
    return max(row.nbytes, 512)
