"""Moves the answers of a group that is leaving to the groups that stay.

An answer goes on where it is until another group has its tokens cached, fetched or computed. Only then is
it cut off, to be continued exactly. So the client sees no pause, and with no taker nothing happens at all.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from stopline.deployments.channel import Call, Peer
from stopline.deployments.fleet.routing import Demand, Router
from stopline.deployments.fleet.routing.sources import book_taker, reading
from stopline.deployments.messages import EngineCall, Loan, Output
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import GENERATE
from stopline.deployments.messages.packing import Packer
from stopline.deployments.messages.reports import GroupInfo

_LOOK_AGAIN_S = 0.5
_PATIENCE_S = 30.0


@dataclass(eq=False)
class OpenAnswer:
    call: EngineCall
    opened: Call
    describe_rest: Callable[[], Demand]
    moving: asyncio.Task[None] | None = None


class HandOvers:
    def __init__(self, router: Router, peers: dict[str, Peer]) -> None:
        self._router, self._peers = router, peers
        self._streams: defaultdict[Peer, set[OpenAnswer]] = defaultdict(set)

    async def see_through(self, peer: Peer, stream: OpenAnswer) -> str | None:
        """Awaits its call's end, or else returns the group on which to make it again."""
        self._streams[peer].add(stream)
        try:
            taker: str | None = await stream.opened.result
            return taker
        finally:
            self._streams[peer].remove(stream)
            if not self._streams[peer]:
                del self._streams[peer]
            if stream.moving:
                stream.moving.cancel()

    def begin(self, peer: Peer, info: GroupInfo, terms: bytes | None) -> None:
        """For a group that is leaving."""
        loan = Loan(terms, 0, _PATIENCE_S, info.weights) if terms else None
        for stream in self._streams.get(peer, ()):
            stream.moving = stream.moving or asyncio.create_task(self._move(stream, info, loan))

    async def _move(self, stream: OpenAnswer, info: GroupInfo, loan: Loan | None) -> None:
        while (rest := stream.describe_rest()).sequences and not rest.first.pooling:
            read = Demand(
                list(map(reading, rest.sequences)), rest.model_identity, rest.weights or info.weights
            )
            longest = max(len(each.prompt_ids) + each.max_tokens for each in rest.sequences)
            with contextlib.suppress(ServingError):
                if (
                    taker := await self._prepare(stream.call, read, loan, min(longest, info.kv_tokens))
                ) and not stream.opened.result.done():
                    stream.opened.result.set_result(taker)  # later outputs are dropped
                    return
            await asyncio.sleep(_LOOK_AGAIN_S)

    async def _prepare(self, call: EngineCall, read: Demand, loan: Loan | None, kv_tokens: int) -> str | None:
        """The group that now has the tokens cached, if any would take them. Raises `ServingError`."""

        def check(output: Output) -> None:
            if output.failure:
                raise ServingError.from_failure(output.failure)

        if any(peer.retired.is_set() for peer in self._peers.values()):  # the router has yet to hear
            return None
        if (booking := book_taker(read, self._router, time.monotonic(), kv_tokens)) is None:
            return None
        length = max(len(each.prompt_ids) + len(each.output_ids) for each in read.sequences)
        loan = loan and replace(loan, num_tokens=length)
        packed = Packer().pack(dict(enumerate(read.sequences)))
        call = replace(
            call, packed=packed, weights=read.weights, has_rounds=False, ticket=booking.ticket, loan=loan
        )
        peer = self._peers[booking.group]
        try:
            await peer.call(GENERATE, call, check)
        finally:
            self._router.release(booking)
        return None if peer.retired.is_set() else booking.group
