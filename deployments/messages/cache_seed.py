"""Separates, in every prefix cache and in routing, prompts whose ids are equal and whose KV must not be."""

import hashlib

import msgspec


def mix_seed(seed: bytes = b"", /, **parts: str | bytes | int | None) -> bytes:
    """A seed that differs whenever `seed` or a named part does. Parts that are empty leave it as it is."""
    if not (given := {name: part for name, part in parts.items() if part}):
        return seed
    return hashlib.blake2b(msgspec.msgpack.encode((seed, given), order="sorted"), digest_size=32).digest()
