"""Finds a call a group to fetch its prompt from. Whatever goes wrong here, the call just goes without."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from stopline.deployments.channel import Peer
from stopline.deployments.fleet.routing import Booking, Demand, Router
from stopline.deployments.fleet.routing.sources import Source, choose_neighbour, choose_reader, wants_reader
from stopline.deployments.messages import Admission, EngineCall, Loan, Output, PromptSource
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import FOLLOW_TERMS, GENERATE
from stopline.deployments.messages.packing import Packer

logger = logging.getLogger("ray.serve")

OnOutput = Callable[[Output], None]


@dataclass
class Lenders:
    """The groups that can supply blocks, as one postprocessor knows them."""

    decoders: Router
    readers: Router
    wake_reader: Callable[[], None] | None = None  # if prefill groups may have scaled to zero
    reader_peers: dict[str, Peer] = field(default_factory=dict)
    terms: dict[str, bytes | None] = field(default_factory=dict)  # of a loan of what each group has cached

    async def follow(self, peer: Peer) -> None:
        await peer.call(FOLLOW_TERMS, on_row=lambda terms: self.terms.update({peer.name: terms}))

    def forget(self, name: str) -> bytes | None:
        """Returns that group's terms."""
        self.readers.remove(name)
        self.reader_peers.pop(name, None)
        return self.terms.pop(name, None)

    def find_neighbour(self, demand: Demand, booking: Booking, router: Router) -> Loan | None:
        source = (
            choose_neighbour(demand, booking, router, time.monotonic()) if len(router.groups) > 1 else None
        )
        if source is None or (terms := self.terms.get(source.group)) is None:
            return None
        return Loan(
            terms, source.num_tokens, source.patience_s, router.groups[source.group].report.info.weights
        )


class Supply:
    """One call's. Close it when the call ends."""

    def __init__(self, lenders: Lenders, demand: Demand, on_output: OnOutput) -> None:
        self._lenders, self._demand, self._on_output = lenders, demand, on_output
        self._reading = contextlib.ExitStack()
        self._offer: Output | None = None
        self._source: PromptSource = "neighbour"
        self._num_supplied = 0
        self.close = self._reading.close

    async def read_elsewhere(self, call: EngineCall) -> None:
        """Returns once a prefill group has begun to lend the prompt, or none will."""
        lenders, demand, now = self._lenders, self._demand, time.monotonic()
        if not lenders.readers.groups:
            if lenders.wake_reader and wants_reader(demand, lenders.decoders, now):
                lenders.wake_reader()
        elif source := choose_reader(demand, lenders.decoders, lenders.readers, now):
            try:
                self._offer = await self._await_offer(call, source)
            except (ServingError, asyncio.TimeoutError) as error:
                logger.warning("request %s: its prefill group did not read it: %r", call.request_id, error)
            if self._offer:
                self._source, demand.lent_tokens = "prefill", source.num_tokens
            else:
                self.close()

    def lend(self, booking: Booking) -> tuple[Loan | None, OnOutput]:
        """For the call on the booked group, and what must then get its outputs."""
        lenders = self._lenders
        loan = (
            self._offer.loan
            if self._offer
            else lenders.find_neighbour(self._demand, booking, lenders.decoders)
        )
        return loan, self._account if loan else self._on_output

    async def _await_offer(self, call: EngineCall, source: Source) -> Output | None:
        lenders, booking, read = self._lenders, source.booking, source.demand
        assert booking and read
        self._reading.callback(lenders.readers.release, booking)
        loan = lenders.find_neighbour(read, booking, lenders.readers)
        packed = Packer().pack({0: read.first})
        call = replace(call, packed=packed, has_rounds=False, ticket=booking.ticket, loan=loan)
        first: asyncio.Future[Output] = asyncio.get_running_loop().create_future()
        peer = lenders.reader_peers[source.group]
        opened = peer.open(GENERATE, call, lambda output: None if first.done() else first.set_result(output))
        self._reading.enter_context(opened)
        timeout_s = source.wait_s + source.patience_s
        await asyncio.wait([first, opened.result], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if not first.done():
            if opened.result.done():
                opened.result.result()
            raise asyncio.TimeoutError
        if (offer := first.result()).loan is None or offer.admission is None:
            return None
        offer.loan = replace(offer.loan, patience_s=source.patience_s, weights=offer.admission.weights or "")
        return offer

    def _account(self, output: Output) -> None:
        if output.admission:
            self.close()  # or a prefill group that is leaving would wait for the whole answer
            output.admission = self._amend(output.admission)
        self._on_output(output)

    def _amend(self, admission: Admission) -> Admission:
        """Tokens that were computed for this request are not cached ones, wherever that was."""
        cached = admission.cached_tokens
        if not admission.fetched_tokens:
            shares_prompt = 0 < self._num_supplied <= cached  # with an earlier choice
            return replace(admission, source=self._source) if shares_prompt else admission
        self._num_supplied = cached
        if self._offer and (there := self._offer.admission):
            cached = max(cached - admission.fetched_tokens, min(cached, there.cached_tokens))
            admission = replace(admission, queued_s=admission.queued_s + there.queued_s)
        return replace(admission, cached_tokens=cached, source=self._source)
