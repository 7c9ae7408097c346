"""Turns the library's KV cache events into the routers' keys.

An event gives blocks' tokens and their parent. Its hashes serve only as labels, since they differ between
releases. It names no salt, so a chain with no known parent is matched to the recent call that has its tokens.
"""

import itertools
from array import array
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stopline.deployments.fleet.prefixes import count_keys, count_tokens, hash_prefixes, hash_span, make_mask

_NUM_RECENT_CALLS = 1024
_NUM_SEARCHED_CALLS = 32  # for the middle of a chain, whose start was in an event that is lost


@dataclass(slots=True)
class _Block:
    parent: "_Block | None"
    token_ids: "array[int]"
    end: int
    mask: int
    last_hash: int  # of the longest named prefix that ends in it or before
    keys: list[int]


class CacheEvents:
    """`expect` may be called on another thread than `read`."""

    def __init__(self) -> None:
        self._calls: deque[tuple[list[int], int]] = deque(maxlen=_NUM_RECENT_CALLS)  # ids and mask
        self._blocks: dict[tuple[int, int], _Block] = {}  # by rank and label, oldest first
        self._roots: Counter[tuple[int, bytes]] = Counter()  # first blocks, by mask and tokens
        self._holders: Counter[int] = Counter()  # under attention DP, several ranks may have a key
        self._window = 0
        self._capacities: dict[int, int] = {}  # in blocks, by rank
        self._changes: dict[int, bool] = {}

    def expect(self, token_ids: list[int], salt: str | None) -> None:
        self._calls.append((token_ids, make_mask(bytes.fromhex(salt or ""))))

    def read(self, events: Iterable[dict[str, Any]], block_size: int) -> dict[int, bool]:
        """As `Step.cache`. Only the widest window's blocks hold whole prefixes."""
        for event in events:
            data, rank, window = event["data"], event.get("attention_dp_rank") or 0, event["window_size"]
            if window < self._window:
                continue
            self._window = window
            if data["type"] == "created":
                self._capacities[rank] = sum(data["num_blocks_per_cache_level"])
            elif data["type"] == "stored":
                self._store(rank, data, block_size)
            elif data["type"] == "removed":
                for label in data["block_hashes"]:
                    self._remove((rank, label))
        # The library cannot repeat a lost event, so a block whose removal was missed must age out.
        if self._capacities and (excess := len(self._blocks) - sum(self._capacities.values())) > 0:
            for name in list(itertools.islice(self._blocks, excess)):
                self._remove(name)
        changes, self._changes = self._changes, {}
        return changes

    def _store(self, rank: int, data: dict[str, Any], block_size: int) -> None:
        parent = self._blocks.get((rank, data["parent_hash"]))
        blocks = [[token["token_id"] for token in each["tokens"]] for each in data["blocks"]]
        if len(blocks[0]) < block_size:
            return
        if parent is None:
            ids = list(itertools.chain.from_iterable(blocks))
            is_root = data["parent_hash"] is None
            if not (parent := (self._find_start if is_root else self._find_middle)(ids, block_size)):
                return
            if not is_root:
                self._add((rank, data["parent_hash"]), parent)
        for block, token_ids in zip(data["blocks"], blocks, strict=True):
            if len(token_ids) == block_size:
                self._add((rank, block["block_hash"]), parent := _extend(parent, token_ids))

    def _find_start(self, ids: list[int], block_size: int) -> _Block | None:
        """Tenants may send equal prompts. The block is then the latest one's that has none yet."""
        first, start = ids[:block_size], array("i", ids[:block_size]).tobytes()
        calls = [
            each for each in self._calls.copy() if each[0][:1] == ids[:1] and each[0][:block_size] == first
        ]
        calls = [each for each in calls if each[0][: len(ids)] == ids[: len(each[0])]] or calls
        if not calls:  # a prompt that is shorter than a block, and its answer
            calls = [each for each in self._calls.copy() if each[0] == first[: len(each[0])]]
        mask = next((mask for _, mask in reversed(calls) if not self._roots[mask, start]), None)
        return _Block(None, array("i"), 0, calls[-1][1] if mask is None else mask, 0, []) if calls else None

    def _find_middle(self, ids: list[int], block_size: int) -> _Block | None:
        """One block that stands for all those before."""
        first = ids[:block_size]
        for call_ids, mask in itertools.islice(reversed(self._calls.copy()), _NUM_SEARCHED_CALLS):
            for end in range(block_size, len(call_ids), block_size):
                if call_ids[end] == first[0] and call_ids[end : end + block_size] == first:
                    hashes = hash_prefixes(call_ids, end)
                    keys = [each ^ mask for each in hashes]
                    return _Block(None, array("i", call_ids[:end]), end, mask, (hashes or [0])[-1], keys)
        return None

    def _add(self, name: tuple[int, int], block: _Block) -> None:
        self._remove(name)
        self._blocks[name] = block
        if block.end == len(block.token_ids):
            self._roots[block.mask, block.token_ids.tobytes()] += 1
        for key in block.keys:
            self._holders[key] += 1
            self._changes[key] = True

    def _remove(self, name: tuple[int, int]) -> None:
        if (block := self._blocks.pop(name, None)) is None:
            return
        if block.end == len(block.token_ids):
            _drop(self._roots, (block.mask, block.token_ids.tobytes()))
        for key in block.keys:
            if _drop(self._holders, key):
                self._changes[key] = False


def _drop(counts: Counter[Any], key: object) -> bool:
    """Whether that was the last."""
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
    return key not in counts


def _extend(parent: _Block, token_ids: list[int]) -> _Block:
    block = _Block(
        parent, array("i", token_ids), parent.end + len(token_ids), parent.mask, parent.last_hash, []
    )
    if not (places := range(count_keys(parent.end), count_keys(block.end))):
        return block
    start, earlier = parent.end, block.parent
    while earlier and start > count_tokens(places[0]):
        token_ids = earlier.token_ids.tolist() + token_ids
        start, earlier = start - len(earlier.token_ids), earlier.parent
    for place in places:
        span = token_ids[count_tokens(place) - start : count_tokens(place + 1) - start]
        block.last_hash = hash_span(block.last_hash, span)
        block.keys.append(block.last_hash ^ block.mask)
    return block
