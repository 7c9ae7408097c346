"""A new group fetches the prefixes that another has been asked for most, beside its first calls."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from stopline.deployments.channel import Address, Listing, Peer
from stopline.deployments.messages import SequenceRequest, Warmth
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import GET_WARMTH

logger = logging.getLogger("ray.serve")

WARM_UP_S = 5.0  # at most, since what cannot be fetched is computed

_MIN_TOKENS = 128
_MAX_PREFIXES = 64
_HALF_LIFE_S = 300.0
_ASK_S = 1.0
_MAX_ASKED = 8


@dataclass(slots=True)
class _Prefix:
    request: SequenceRequest
    hits: float
    hit_at: float

    def count_hits(self, now: float) -> float:
        return self.hits * 0.5 ** ((now - self.hit_at) / _HALF_LIFE_S)


class HotPrefixes:
    def __init__(self) -> None:
        self._prefixes: dict[int, _Prefix] = {}

    def note(self, request: SequenceRequest, num_cached: int, now: float) -> None:
        """Not of those that would have a new group load an adapter or encode a picture."""
        if num_cached < _MIN_TOKENS or request.adapter or request.images or request.output_ids:
            return
        key = hash((request.cache_seed, *request.prompt_ids[:num_cached]))
        if (prefix := self._prefixes.get(key)) is None:
            if len(self._prefixes) == _MAX_PREFIXES:
                del self._prefixes[min(self._prefixes, key=lambda each: self._prefixes[each].count_hits(now))]
            # A sequence's last token is never taken from the cache, so one more follows the prefix.
            ids, seed = [*request.prompt_ids[:num_cached], 0], request.cache_seed
            read = SequenceRequest(prompt_ids=ids, max_tokens=0, cache_seed=seed, is_lending=True)
            prefix = self._prefixes[key] = _Prefix(read, 0, now)
        prefix.hits, prefix.hit_at = prefix.count_hits(now) + 1, now

    def list_hottest(self, max_tokens: int, now: float) -> list[SequenceRequest]:
        """One hit may be only a conversation's next turn, which will stay where it is."""
        hottest = []
        for prefix in sorted(self._prefixes.values(), key=lambda each: -each.count_hits(now)):
            if prefix.hits > 1 and len(prefix.request.prompt_ids) <= max_tokens:
                hottest.append(prefix.request)
                max_tokens -= len(prefix.request.prompt_ids)
        return hottest


async def warm_up(listings: Mapping[str, Listing], take: Callable[[Warmth], Awaitable[bool]]) -> None:
    """Offers `take` the other groups' warmth, until it says that one is of use. Never fails."""
    addresses = [each for each in listings.values() if isinstance(each, Address)]
    addresses = random.sample(addresses, min(len(addresses), _MAX_ASKED))
    answers = zip(addresses, await asyncio.gather(*map(_try_to_ask, addresses)), strict=True)
    offers = [(address, warmth) for address, warmth in answers if warmth]
    # Groups that started with this one have no prefixes yet, and may lack the others' salt.
    offers.sort(key=lambda each: (bool(each[1].prefixes), bool(each[1].cache_salt)), reverse=True)
    for address, warmth in offers:
        with contextlib.suppress(ServingError, asyncio.TimeoutError):
            if not await asyncio.wait_for(take(warmth), WARM_UP_S):
                continue
            if warmth.prefixes:
                logger.info("Warmed up on %d of another group's prefixes.", len(warmth.prefixes))
        # The salt that it took may have been from just before a reset.
        if latest := await _try_to_ask(address):
            await take(replace(latest, prefixes=[]))
        return


async def _try_to_ask(address: Address) -> Warmth | None:
    try:
        return await asyncio.wait_for(_ask(address), _ASK_S)
    except (OSError, ServingError, asyncio.TimeoutError):
        return None


async def _ask(address: Address) -> Warmth:
    await (peer := Peer("engine", "")).connect(address)
    with contextlib.closing(peer):
        warmth: Warmth = await peer.call(GET_WARMTH)
        return warmth
