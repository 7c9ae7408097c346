"""Who holds each block of the KV cache, and which blocks can be found again by their contents."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable


def hash_block(parent: bytes, token_ids: list[int]) -> bytes:
    """Names a full block by its tokens and all before them. The first one's `parent` is the cache seed.

    The hash is cryptographic, since a collision would answer one user from another's prompt.
    """
    return hashlib.blake2b(parent + array("i", token_ids).tobytes(), digest_size=32).digest()


class BlockPool:
    """Each block is held by sequences, idle (unheld, but findable until its space is needed), or empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_holders = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so that few pages are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._keys_by_block: dict[int, list[int]] = {}  # the routers' names of prefixes that end in it
        self._changes: dict[int, bool] = {}  # whether each of those is now held
        self.watchers: list[
            Callable[[bytes, int | None], None]
        ] = []  # told of a hash's block, or of its loss

    @property
    def num_available(self) -> int:
        return len(self._empty) + len(self._idle)

    def holds(self, block_hash: bytes) -> bool:
        return block_hash in self._block_by_hash

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The published blocks for as many of the first hashes as have one."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def can_take(self, num_new: int, shared: Iterable[int] = ()) -> bool:
        return num_new + sum(block in self._idle for block in shared) <= self.num_available

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._num_holders[block] += 1

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_by_hash[block_hash := self._hash_by_block.pop(block)]
            for watcher in self.watchers:
                watcher(block_hash, None)
            for key in self._keys_by_block.pop(block, ()):
                self._changes[key] = False
        self._num_holders[block] = 1
        return block

    def publish(self, block: int, block_hash: bytes, keys: list[int] | None = None) -> None:
        """Makes a held block findable, unless another with the same contents already is."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash], self._hash_by_block[block] = block, block_hash
            for watcher in self.watchers:
                watcher(block_hash, block)
            if keys:
                self._keys_by_block[block] = keys
                for key in keys:
                    self._changes[key] = True

    def take_changes(self) -> dict[int, bool]:
        changes, self._changes = self._changes, {}
        return changes

    def release(self, blocks: list[int]) -> None:
        # Last first, so that eviction shortens a cached prefix rather than cutting off its start.
        for block in reversed(blocks):
            self._num_holders[block] -= 1
            if self._num_holders[block] == 0:
                if block in self._hash_by_block:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def demote(self, blocks: list[int]) -> None:
        """Those that are idle become the first to be evicted, from the last one back."""
        for block in blocks:
            if block in self._idle:
                self._idle.move_to_end(block, last=False)

    def check_integrity(self, tables: Iterable[list[int]]) -> None:
        """Asserts that the books balance, given every live sequence's blocks."""
        held = Counter(block for table in tables for block in table)
        assert self._num_holders == [held[block] for block in range(self.num_blocks)]
        assert sorted([*held, *self._idle, *self._empty]) == list(range(self.num_blocks))
        assert self._block_by_hash == {block_hash: block for block, block_hash in self._hash_by_block.items()}
        assert all(block in self._hash_by_block for block in self._idle)
        assert not any(block in self._hash_by_block for block in self._empty)
        assert all(block in self._hash_by_block for block, count in held.items() if count > 1)
