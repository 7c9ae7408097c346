"""The blocks of the cache that a fill takes, once its sequence's turn has come."""

from typing import NamedTuple

from stopline.deployments.engine.scheduling.news import name_prefixes
from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.transfer.pull import Wanted


class Reservation(NamedTuple):
    held: dict[int, list[int]]  # each pool's blocks, with those that were cached already
    wanted: list[Wanted]


class Room:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pools = scheduler.pools

    def lacks_any(self, hashes: list[bytes]) -> bool:
        return any(self._find_missing(pool, hashes) for pool in self._pools)

    def reserve(self, hashes: list[bytes]) -> Reservation | None:
        """None if a pool has no room."""
        held = {name: self._find_held(name, hashes) for name in self._pools}
        missing = {name: self._find_missing(name, hashes) for name in self._pools}
        if not all(pool.can_take(len(missing[name]), held[name]) for name, pool in self._pools.items()):
            return None
        wanted: list[Wanted] = []
        for name, pool in self._pools.items():
            pool.share(held[name])  # or making room for the rest might evict them
            wanted += [Wanted(name, each, pool.take()) for each in missing[name]]
        for each in wanted:
            held[each.pool].append(each.block)
        return Reservation(held, wanted)

    def publish(self, sequence: Sequence, hashes: list[bytes], written: list[Wanted]) -> None:
        size = self._scheduler.block_size
        starts = {block_hash: place * size for place, block_hash in enumerate(hashes)}
        for pool, block_hash, block in written:
            keys = None if pool else name_prefixes(sequence, starts[block_hash], starts[block_hash] + size)
            self._pools[pool].publish(block, block_hash, keys)

    def release(self, reservation: Reservation) -> None:
        for pool, blocks in reservation.held.items():
            self._pools[pool].release(blocks)

    def _list_needed(self, pool: int, hashes: list[bytes]) -> list[bytes]:
        """Layers with a window need only the blocks that the next token sees."""
        size = self._scheduler.block_size
        return hashes[max(0, len(hashes) * size - pool + 1) // size :] if pool else hashes

    def _find_missing(self, pool: int, hashes: list[bytes]) -> list[bytes]:
        return [each for each in self._list_needed(pool, hashes) if not self._pools[pool].holds(each)]

    def _find_held(self, pool: int, hashes: list[bytes]) -> list[int]:
        return self._pools[pool].find_prefix(filter(self._pools[pool].holds, self._list_needed(pool, hashes)))
