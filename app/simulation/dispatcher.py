"""What a postprocessor does for a request: it has a prefill group read it if that pays, and calls a group."""

from collections.abc import Callable
from functools import partial

from stopline.app.simulation.clock import HOP_S, VirtualClock
from stopline.app.simulation.fills import Supplier
from stopline.app.simulation.fleet import VirtualFleet
from stopline.app.simulation.group import VirtualCall
from stopline.app.simulation.request import VirtualRequest
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.fleet.routing import Booking, Demand, Router
from stopline.deployments.fleet.routing.sources import choose_neighbour, choose_reader, reading, wants_reader
from stopline.deployments.messages import Output
from stopline.deployments.messages.errors import ServingError


class Dispatcher:
    def __init__(
        self,
        decoders: VirtualFleet,
        readers: VirtualFleet,
        make_router: Callable[[], Router],
        clock: VirtualClock,
        on_end: Callable[[VirtualRequest], None],
    ) -> None:
        self.num_open = 0
        self._decoders, self._readers = decoders, readers
        self._router, self._reader_router = (
            decoders.subscribe(make_router()),
            readers.subscribe(make_router()),
        )
        self._clock = clock
        self._on_end = on_end

    def answer(self, request: VirtualRequest) -> None:
        self.num_open += 1
        demand, now = request.make_demand(), self._clock.now
        if (source := choose_reader(demand, self._router, self._reader_router, now)) and source.booking:
            self._read(request, demand, source.booking, source.num_tokens)
            return
        if self._readers.can_wake and wants_reader(demand, self._router, now):
            self._readers.waiting.append(lambda: None)
        self._route(request, demand, None)

    def _read(self, request: VirtualRequest, demand: Demand, booking: Booking, num_tokens: int) -> None:
        sequence = request.make_sequence(reading(demand.first))
        loan = _Reading(num_tokens, self._readers.ready[booking.group].count_held)

        def on_start() -> None:
            request.cached_tokens, demand.lent_tokens = sequence.num_cached, num_tokens
            self._clock.call_later(HOP_S, self._route, request, demand, loan)

        def on_output(output: Output) -> None:
            self._reader_router.release(booking)
            loan.end()

        neighbour = self._find_neighbour(demand, booking, self._reader_router, self._readers)
        call = VirtualCall(sequence, booking.ticket, on_output, neighbour, on_start)
        self._send(
            self._readers, self._reader_router, booking, call, partial(self._route, request, demand, None)
        )

    def _route(self, request: VirtualRequest, demand: Demand, loan: "_Reading | None") -> None:
        retry = partial(self._route, request, demand, loan)
        try:
            booking = self._router.route(demand, self._clock.now)
        except ServingError:
            self._end(request)
            return
        if booking is None:
            self._decoders.waiting.append(retry)
            if (limit_s := self._router.config.max_queue_wait_s) is not None:
                self._clock.call_later(limit_s, self._give_up, request, retry)
            return
        sequence = request.make_sequence(demand.first)

        def on_output(output: Output) -> None:
            if output.admission:
                request.first_token_at = self._clock.now + HOP_S
                # What a prefill group computed for this request was in no cache.
                own = sequence.fetched.start if loan else output.admission.cached_tokens
                request.cached_tokens = max(request.cached_tokens, own)
            if output.finished:
                request.ended_at = self._clock.now + HOP_S
                self._router.release(booking)
                self._end(request)

        supplier = (
            Supplier(loan.num_tokens, loan.ask)
            if loan
            else self._find_neighbour(demand, booking, self._router, self._decoders)
        )
        call = VirtualCall(sequence, booking.ticket, on_output, supplier)
        self._send(self._decoders, self._router, booking, call, retry)

    def _send(
        self,
        fleet: VirtualFleet,
        router: Router,
        booking: Booking,
        call: VirtualCall,
        retry: Callable[[], None],
    ) -> None:
        def arrive() -> None:
            if not ((group := fleet.ready.get(booking.group)) and group.take(call)):
                self._clock.call_later(HOP_S, router.release, booking)
                self._clock.call_later(HOP_S, retry)

        self._clock.call_later(HOP_S, arrive)

    def _find_neighbour(
        self, demand: Demand, booking: Booking, router: Router, fleet: VirtualFleet
    ) -> Supplier | None:
        if (source := choose_neighbour(demand, booking, router, self._clock.now)) is None:
            return None
        count_cached, most = fleet.ready[source.group].count_cached, source.num_tokens
        return Supplier(most, lambda sequence, on_ready: on_ready(min(most, count_cached(sequence))))

    def _give_up(self, request: VirtualRequest, retry: Callable[[], None]) -> None:
        if retry in (waiting := self._decoders.waiting):
            waiting[waiting.index(retry)] = lambda: None  # the group goes on starting
            self._end(request)

    def _end(self, request: VirtualRequest) -> None:
        self.num_open -= 1
        self._on_end(request)


class _Reading:
    """A prompt that a prefill group is reading."""

    def __init__(self, num_tokens: int, count_held: Callable[[Sequence], int]) -> None:
        self.num_tokens = num_tokens
        self._count_held = count_held
        self._has_ended = False
        self._on_ready: Callable[[int], None] | None = None

    def ask(self, sequence: Sequence, on_ready: Callable[[int], None]) -> None:
        if not self._has_ended:
            self._on_ready = on_ready
        else:
            on_ready(self._count_held(sequence))

    def end(self) -> None:
        self._has_ended = True
        on_ready, self._on_ready = self._on_ready, None
        if on_ready:
            on_ready(self.num_tokens)
