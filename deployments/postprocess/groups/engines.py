"""A model's engine groups, as a session calls them: the router, on the channel and the wall clock."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec.structs import replace

from stopline.deployments.channel import Call, Peer, Pool
from stopline.deployments.fleet.reporter import OUTBID, REPORT_EVERY_S
from stopline.deployments.fleet.routing import QUEUE_TOO_LONG, Booking, Demand, Router
from stopline.deployments.messages import EngineCall, Output
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import FOLLOW_REPORTS, GENERATE
from stopline.deployments.messages.reports import GroupReport
from stopline.deployments.observability.tracing import Tracer
from stopline.deployments.postprocess.groups.hand_over import HandOvers, OpenAnswer
from stopline.deployments.postprocess.groups.supply import Lenders, Supply

_LOOK_AGAIN_S = 1.0  # a group that dies before its first report sends no news


class _MissedReportError(Exception):
    pass


class Engines:
    def __init__(
        self,
        pool: Pool,
        routing: RoutingConfig,
        tracer: Tracer | None,
        wake_reader: Callable[[], None] | None = None,
    ) -> None:
        self.router = Router(routing)
        self._lenders = Lenders(self.router, Router(routing), wake_reader)
        self._pool = pool
        self._tracer = tracer
        self._peers: dict[str, Peer] = {}  # those that have reported
        self._has_news = asyncio.Event()
        self._waking: asyncio.Task[None] | None = None
        self._hand_overs = HandOvers(self.router, self._peers)
        pool.follow(self._follow)
        pool.follow(self._lenders.follow)

    async def generate(
        self,
        call: EngineCall,
        demand: Demand,
        on_open: Callable[[Call], None],
        on_output: Callable[[Output], None],
        describe_rest: Callable[[], Demand],
    ) -> None:
        """Runs the call on the best group, which `demand` then avoids if it fails. Raises `ServingError`.

        If it is leaving and another takes the rest over, this returns early, and `demand` avoids all others.
        """
        span = self._tracer.span("engine", call.trace) if self._tracer else contextlib.nullcontext()
        with span, contextlib.closing(Supply(self._lenders, demand, on_output)) as supply:
            await supply.read_elsewhere(call)
            while True:
                booking = await self._route(demand)
                peer = self._peers[booking.group]
                try:
                    loan, on_row = supply.lend(booking)
                    with peer.open(
                        GENERATE, replace(call, ticket=booking.ticket, loan=loan), on_row
                    ) as opened:
                        on_open(opened)
                        if taker := await self._hand_overs.see_through(
                            peer, OpenAnswer(call, opened, describe_rest)
                        ):
                            demand.avoid = self._peers.keys() - {taker}
                    return
                except ServingError as error:
                    if error.failure.code != OUTBID:
                        demand.avoid = {*demand.avoid, booking.group}
                        raise
                finally:
                    self.router.release(booking)

    async def _route(self, demand: Demand) -> Booking:
        limit_s = self.router.limit_wait_s(demand)
        if limit_s is not None and not self._can_foresee():
            await self._wait_within(limit_s)
        try:
            return await self._book(demand)
        except ServingError as error:
            if error.failure.code != QUEUE_TOO_LONG:
                raise
        await asyncio.sleep(2 * REPORT_EVERY_S)  # the answer that this client has just had may still count
        return await self._book(demand)

    async def _book(self, demand: Demand) -> Booking:
        for name in [name for name, peer in self._peers.items() if peer.retired.is_set()]:
            self._forget(name)
        await self._wait_for_group()
        if booking := self.router.route(demand, time.monotonic()):
            return booking
        raise ServingError("overloaded", "no engine group has the weights that this request began on")

    def _can_foresee(self) -> bool:
        """Whether a wait can be predicted. That takes a step model, unless some group is idle."""
        return any(each.model or not each.load.waiting for each in self.router.groups.values())

    async def _wait_within(self, limit_s: float) -> None:
        """A group that has scaled to zero goes on starting, for the client's next try."""
        if not self._peers and (self._waking is None or self._waking.done()):
            self._waking = asyncio.create_task(self._wake())
        deadline = time.monotonic() + max(limit_s, 2 * REPORT_EVERY_S)
        while not self._can_foresee():
            if (left_s := deadline - time.monotonic()) <= 0:
                message = f"no engine group could start the request within max_queue_wait_s, {limit_s:g} s"
                raise ServingError("overloaded", message, code=QUEUE_TOO_LONG)
            await self._wait_for_news(left_s)

    async def _wake(self) -> None:
        with contextlib.suppress(ServingError):
            await self._pool.wait()

    async def _wait_for_group(self) -> None:
        while not self._peers:
            await self._pool.wait()
            if not self._peers:
                await self._wait_for_news(_LOOK_AGAIN_S)

    async def _wait_for_news(self, timeout_s: float) -> None:
        self._has_news.clear()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), timeout_s)

    async def _follow(self, peer: Peer) -> None:
        router, peers = self.router, self._peers
        if peer.is_auxiliary:
            router, peers = self._lenders.readers, self._lenders.reader_peers

        def on_report(report: GroupReport) -> None:
            if peer.retired.is_set():
                return
            if not router.update(peer.name, report):
                raise _MissedReportError
            peers[peer.name] = peer
            self._has_news.set()

        try:
            while True:  # each subscription begins with a snapshot
                with contextlib.suppress(_MissedReportError):
                    await peer.call(FOLLOW_REPORTS, router.id, on_report)
        finally:
            self._forget(peer.name)

    def _forget(self, name: str) -> None:
        peer, terms = self._peers.pop(name, None), self._lenders.forget(name)
        if peer and peer.is_leaving:
            self._hand_overs.begin(peer, self.router.groups[name].report.info, terms)
        self.router.remove(name)
