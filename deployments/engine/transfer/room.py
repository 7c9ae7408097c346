"""The blocks that a fill needs, and when it may have them. The simulator goes by the same rules."""

from collections import Counter
from typing import NamedTuple

from stopline.deployments.engine.scheduling.news import name_prefixes
from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.transfer.pull import Wanted
from stopline.deployments.messages import QueueKey

_SPARE_SHARE = 0.01  # of a pool is left for the running sequences to grow into


class Reservation(NamedTuple):
    held: dict[int, list[int]]  # each pool's blocks, with those that were cached already
    wanted: list[Wanted]


class Room:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pools = scheduler.pools

    def lacks_any(self, hashes: list[bytes]) -> bool:
        return any(self._find_missing(pool, hashes) for pool in self._pools)

    def make(self, sequence: Sequence, hashes: list[bytes]) -> bool:
        """Whether there is room, once flex sequences have given way."""
        while not self._has_room(hashes, self._count_promised(sequence.request.queue_key)):
            if not self._scheduler.preempt_flex_for(sequence):
                return False
        return True

    def is_worth_waiting(self, sequence: Sequence) -> bool:
        """With no room to fetch there is none to compute, unless in the queue it would displace another."""
        key, running = (
            sequence.request.queue_key,
            [each.request.queue_key for each in self._scheduler.running],
        )
        places = Counter(each.tenant for each in running)
        has_its_share = places[key.tenant] + 1 >= max(places.values(), default=0)
        return has_its_share and all(
            each.priority <= key.priority for each in running if each.tenant == key.tenant
        )

    def reserve(self, hashes: list[bytes]) -> Reservation:
        held, wanted = {name: self._find_held(name, hashes) for name in self._pools}, []
        for name, pool in self._pools.items():
            pool.share(held[name])  # or making room for the rest might evict them
            wanted += [Wanted(name, each, pool.take()) for each in self._find_missing(name, hashes)]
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

    def _count_promised(self, key: QueueKey) -> int:
        """Blocks for queued sequences: all for those that start first, and else what was fetched for them."""

        def is_ahead(other: QueueKey) -> bool:
            is_sooner = (other.priority, other.arrived_at) <= (key.priority, key.arrived_at)
            return is_sooner and other.tenant == key.tenant and other.is_flex <= key.is_flex

        waiting = self._scheduler.waiting
        spans = (each.token_ids if is_ahead(each.request.queue_key) else each.fetched for each in waiting)
        return sum(map(len, spans)) // self._scheduler.block_size

    def _has_room(self, hashes: list[bytes], num_promised: int) -> bool:
        for name, pool in self._pools.items():
            held, num_used = self._find_held(name, hashes), pool.num_blocks - pool.num_available
            num_kept = min(num_used, int(pool.num_blocks * _SPARE_SHARE)) + (0 if name else num_promised)
            if not pool.can_take(len(self._list_needed(name, hashes)) - len(held) + num_kept, held):
                return False
        return True

    def _list_needed(self, pool: int, hashes: list[bytes]) -> list[bytes]:
        """Layers with a window need only the blocks that the next token sees."""
        size = self._scheduler.block_size
        return hashes[max(0, len(hashes) * size - pool + 1) // size :] if pool else hashes

    def _find_missing(self, pool: int, hashes: list[bytes]) -> list[bytes]:
        return [each for each in self._list_needed(pool, hashes) if not self._pools[pool].holds(each)]

    def _find_held(self, pool: int, hashes: list[bytes]) -> list[int]:
        return self._pools[pool].find_prefix(filter(self._pools[pool].holds, self._list_needed(pool, hashes)))
