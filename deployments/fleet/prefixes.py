"""Names a prompt's prefixes, so that groups can say which they hold without sending any tokens.

A key is 64 bits and no secret: a collision costs a cache miss, never a wrong answer. Keys under different
cache seeds are unrelated, so one tenant's prompts do not steer another's.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache

from stopline.deployments.messages.cache_seed import mix_seed

# Only some prefixes have keys. Further into a prompt a few hundred tokens matter less, so they thin out.
_SHORT_SPAN, _LONG_SPAN = 64, 512
_NUM_SHORT = 32
_SHORT_TOKENS = _NUM_SHORT * _SHORT_SPAN


def count_keys(num_tokens: int) -> int:
    """How many prefixes of so many tokens have keys."""
    if num_tokens <= _SHORT_TOKENS:
        return num_tokens // _SHORT_SPAN
    return _NUM_SHORT + (num_tokens - _SHORT_TOKENS) // _LONG_SPAN


def count_tokens(num_keys: int) -> int:
    """The length of the longest of the first `num_keys` prefixes."""
    if num_keys <= _NUM_SHORT:
        return num_keys * _SHORT_SPAN
    return _SHORT_TOKENS + (num_keys - _NUM_SHORT) * _LONG_SPAN


def hash_span(parent: int, token_ids: Sequence[int]) -> int:
    """Python hashes integers alike in every process."""
    return hash((parent, tuple(token_ids)))


def hash_prefixes(token_ids: Sequence[int], num_tokens: int, hashes: list[int] | None = None) -> list[int]:
    """Extends `hashes` over the first `num_tokens`."""
    hashes = [] if hashes is None else hashes
    parent, start = hashes[-1] if hashes else 0, count_tokens(len(hashes))
    for place in range(len(hashes), count_keys(num_tokens)):
        end = start + (_SHORT_SPAN if place < _NUM_SHORT else _LONG_SPAN)
        hashes.append(parent := hash_span(parent, token_ids[start:end]))
        start = end
    return hashes


def salt_seed(cache_seed: bytes, cache_salt: bytes) -> bytes:
    """The seed that a group gives its backend. With a new salt it finds nothing that it cached before."""
    return mix_seed(cache_seed, group=cache_salt)


@lru_cache(256)
def make_mask(seed: bytes) -> int:
    """A prefix's key is its hash XOR this, so that a prompt is hashed once for groups of any salt."""
    return int.from_bytes(hashlib.blake2b(seed, digest_size=8).digest(), "big", signed=True)
