"""A caller's connections to all the replicas of one stage."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from stopline.deployments.channel.client import Peer
from stopline.deployments.channel.tls import Address
from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import NoReplicaError, ReplicaLostError, ServingError
from stopline.deployments.messages.methods import Method

Listing = Address | Failure  # where a replica takes calls, or why it takes none

_CONNECT_S = 15.0
_RECONNECT_AFTER_S = 0.5
_SETTLE_S = 2.0


async def _follow(follower: Callable[[Peer], Awaitable[None]], peer: Peer) -> None:
    with contextlib.suppress(ReplicaLostError):
        await follower(peer)


class Pool:
    """Listings say whom to try. From then on a connection is the truth, so stale listings fail no call."""

    def __init__(
        self, stage: str, patience_s: float = 0, wake: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """A call that finds no replica runs `wake` while it waits, for up to `patience_s`."""
        self.stage = stage
        self.patience_s = patience_s
        self._wake = wake
        self._listings: Mapping[str, Listing] = {}
        self._peers: dict[str, Peer] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._followers: list[Callable[[Peer], Awaitable[None]]] = []
        self._following: dict[str, list[asyncio.Task[None]]] = {}
        self._changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def peers(self) -> list[Peer]:
        """Those that take calls, but for auxiliary ones."""
        return [peer for peer in self._peers.values() if not (peer.retired.is_set() or peer.is_auxiliary)]

    def update(self, listings: Mapping[str, Listing]) -> None:
        """All the stage's replicas, by name."""
        self._listings = listings
        for name, peer in self._peers.items():
            if peer.is_successor and name not in listings:  # it was only lent, and would not say so itself
                peer.retired.set()
        for name, keeper in list(self._keepers.items()):
            if keeper.done() and name not in listings:
                del self._keepers[name]
        for name, listing in listings.items():
            if isinstance(listing, Address) and name not in self._keepers:
                self._keepers[name] = asyncio.create_task(self._keep_connected(name, listing))
        self._notify()

    def follow(self, follower: Callable[[Peer], Awaitable[None]]) -> None:
        """Runs `follower` on each connection, present or future, and cancels it when that peer retires."""
        self._followers.append(follower)
        for name, peer in self._peers.items():
            self._following[name].append(asyncio.create_task(_follow(follower, peer)))

    async def wait(self) -> list[Peer]:
        """At least one peer. Raises `NoReplicaError`."""
        if peers := self.peers:
            return peers
        waking = asyncio.ensure_future(self._wake() if self._wake else asyncio.sleep(0))
        try:
            return await asyncio.wait_for(self._wait(waking), self.patience_s)
        except asyncio.TimeoutError:
            raise NoReplicaError(f"no {self.stage} replica came up in {self.patience_s:g} s") from None
        finally:
            if not waking.cancel() and not waking.cancelled():
                waking.exception()

    async def pick(self) -> Peer:
        """One on which this caller has the fewest calls open. Raises `NoReplicaError`."""
        peers = await self.wait()
        return min(peers, key=lambda peer: (peer.num_open, random.random()))

    async def everyone(self) -> list[Peer]:
        """The stage's own that stay, auxiliary ones too. Raises `ServingError` if one cannot be reached."""
        try:
            await asyncio.wait_for(self._settle(), _SETTLE_S)
        except asyncio.TimeoutError:
            raise ServingError("unavailable", f"a replica of {self.stage} cannot be reached") from None
        return [peer for peer in self._peers.values() if not (peer.retired.is_set() or peer.is_successor)]

    async def broadcast(self, method: Method, argument: object = None) -> dict[str, Any]:
        """The result of `everyone`, by name."""
        peers = await self.everyone()
        results = await asyncio.gather(*(peer.call(method, argument) for peer in peers))
        return {peer.name: result for peer, result in zip(peers, results, strict=True)}

    def close(self) -> None:
        for peer in self._peers.values():
            peer.abort()
        for keeper in self._keepers.values():
            keeper.cancel()

    async def _wait(self, waking: asyncio.Future[None]) -> list[Peer]:
        while not (peers := self.peers):
            failures = [each for each in self._listings.values() if isinstance(each, Failure)]
            if failures and not self._count_unconnected():
                raise NoReplicaError(failures[0].message)
            if waking.done():
                waking.result()
            pending = [self._changed] if waking.done() else [self._changed, waking]
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        return peers

    async def _settle(self) -> None:
        while self._count_unconnected():
            await asyncio.wait([self._changed])

    def _count_unconnected(self) -> int:
        return sum(not keeper.done() and name not in self._peers for name, keeper in self._keepers.items())

    async def _keep_connected(self, name: str, address: Address) -> None:
        asyncio.current_task().add_done_callback(lambda _: self._notify())  # type: ignore[union-attr]
        while name in self._listings:
            peer = Peer(self.stage, name)
            try:
                await asyncio.wait_for(peer.connect(address), _CONNECT_S)
            except ConnectionRefusedError:
                return  # it has died or is leaving
            except (OSError, asyncio.TimeoutError):
                pass
            else:
                await self._use(peer)
            if peer.is_leaving:
                return
            await asyncio.sleep(_RECONNECT_AFTER_S)
        del self._keepers[name]  # it may be listed again, as by a new directory

    async def _use(self, peer: Peer) -> None:
        self._following[peer.name] = [asyncio.create_task(_follow(each, peer)) for each in self._followers]
        self._peers[peer.name] = peer
        self._notify()
        try:
            await peer.retired.wait()
        finally:
            del self._peers[peer.name]
            for task in self._following.pop(peer.name):
                task.cancel()

    def _notify(self) -> None:
        self._changed.set_result(None)
        self._changed = asyncio.get_running_loop().create_future()
