"""The changes to the scheduler's pools that the ranks have yet to hear of."""

from collections.abc import Mapping
from functools import partial

from stopline.deployments.engine.scheduling.block_pool import BlockPool
from stopline.deployments.engine.transfer.inventory import Key


class BlockLedger:
    def __init__(self, pools: Mapping[int, BlockPool]) -> None:
        self._evicted: list[Key] = []
        self._stored: dict[Key, int] = {}
        for name, pool in pools.items():
            pool.watchers.append(partial(self._note, name))

    def take_evicted(self) -> list[Key]:
        """Before any block is written."""
        evicted, self._evicted = self._evicted, []
        return evicted

    def take_stored(self) -> list[tuple[int, bytes, int]]:
        """Only after a step, since the scheduler publishes blocks as it plans to compute them."""
        stored, self._stored = self._stored, {}
        return [(*key, block) for key, block in stored.items()]

    def _note(self, pool: int, block_hash: bytes, block: int | None) -> None:
        if block is not None:
            self._stored[pool, block_hash] = block
        elif self._stored.pop((pool, block_hash), None) is None:
            self._evicted.append((pool, block_hash))
