"""Guesses which engine group has the start of a prompt cached, from where earlier prompts were sent."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence

SPAN_TOKENS = 64  # prompts are compared in spans of this size; to reuse less saves too little to matter
MAX_SPANS = 2**17  # about 8 million tokens of history, in 20 MB

# A group is overloaded once it has this much more than the average.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 3


class Affinity:
    def __init__(self) -> None:
        self._groups: OrderedDict[int, str] = OrderedDict()  # hash of a prefix -> where it last went

    def choose(
        self, prompt_ids: Sequence[int], loads: Mapping[str, int], batch_size: int, seed: bytes = b""
    ) -> str | None:
        """The group to prefer, or None if the least loaded will do. `loads` counts open requests."""
        prefixes = list(_hash_prefixes(prompt_ids, seed))
        if not prefixes:
            return None
        limit = min(batch_size, sum(loads.values()) / len(loads) * _LOAD_FACTOR + _LOAD_SLACK)
        open_groups = {group for group, load in loads.items() if load < limit}
        for prefix in reversed(prefixes):
            if (group := self._groups.get(prefix)) in open_groups:
                return group
        # Rendezvous hashing, so that routers in different processes send a new prefix to the same group.
        return max(open_groups, key=lambda group: _weigh(prefixes[0], group), default=None)

    def remember(self, prompt_ids: Sequence[int], group: str, seed: bytes = b"") -> None:
        for prefix in _hash_prefixes(prompt_ids, seed):
            self._groups[prefix] = group
            self._groups.move_to_end(prefix)
        while len(self._groups) > MAX_SPANS:
            self._groups.popitem(last=False)


def _hash_prefixes(token_ids: Sequence[int], seed: bytes) -> Iterator[int]:
    """Python hashes integers alike in every process. A collision costs only a cache miss."""
    prefix = int.from_bytes(seed, "big")
    for end in range(SPAN_TOKENS, len(token_ids) + 1, SPAN_TOKENS):
        prefix = hash((prefix, *token_ids[end - SPAN_TOKENS : end]))
        yield prefix


def _weigh(prefix: int, group: str) -> bytes:
    return hashlib.blake2s(f"{prefix} {group}".encode(), digest_size=8).digest()
