"""Plays a trace to a simulated fleet."""

import random
from collections.abc import Callable
from functools import partial

import numpy as np

from stopline.app.graph.settings import Settings
from stopline.app.simulation.clock import HOP_S, VirtualClock
from stopline.app.simulation.fleet import VirtualFleet
from stopline.app.simulation.group import Blueprint
from stopline.app.simulation.outcome import Outcome
from stopline.app.simulation.visit import Visit
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE
from stopline.deployments.engine.selection import GPU_BATCH_SIZE
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.fleet.routing import Booking, Demand, Router
from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.scaler import Scaler
from stopline.deployments.fleet.targets import Targets
from stopline.deployments.fleet.traces.trace import Trace
from stopline.deployments.messages import Output
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.errors import ServingError

MakeRouter = Callable[[RoutingConfig, int], Router]  # from the settings and a seed

_BLOCKS_PER_REQUEST = 16  # at least, so that rounding up to whole blocks wastes little of the cache


def simulate(
    trace: Trace,
    settings: Settings,
    make_router: MakeRouter = Router,
    num_routers: int = 1,
    on_end: Callable[[], object] | None = None,
) -> Outcome:
    """`on_end` is called for each request. The same arguments give the same outcome."""
    return Replay(trace, settings, make_router, num_routers, on_end).run()


class Replay:
    """Stands for the clients and the postprocessors."""

    def __init__(
        self,
        trace: Trace,
        settings: Settings,
        make_router: MakeRouter,
        num_routers: int,
        on_end: Callable[[], object] | None,
    ) -> None:
        engine, routing = settings.part(SimulatedConfig), settings.part(RoutingConfig)
        if "max_batch_size" not in settings.model_fields_set:
            engine = engine.model_copy(update={"max_batch_size": GPU_BATCH_SIZE})
        self._arrivals = trace.arrivals
        self._settings = settings
        self._blueprint = Blueprint(engine, routing, trace.block_size or _choose_block_size(trace))
        self._on_end = on_end
        self._clock = VirtualClock()
        self._random = random.Random(0)
        routers = [make_router(routing, seed) for seed in range(num_routers)]
        self._fleet = VirtualFleet(self._blueprint, Scaler(ScalingRules.of(settings)), routers, self._clock)
        self._max_seq_len = min(engine.profile.kv_tokens, settings.max_seq_len or engine.profile.kv_tokens)
        self._num_open = [0] * num_routers
        self._num_left = count = len(trace.arrivals)
        self._cached_tokens = np.zeros(count, int)
        self._first_token_at, self._ended_at = np.full(count, np.nan), np.full(count, np.nan)

    def run(self) -> Outcome:
        self._clock.call_at(self._arrivals[0].at_s, self._arrive, 0)
        self._clock.run_until(lambda: not self._num_left)
        arrived_at, prompt_tokens, output_tokens = map(np.array, list(zip(*self._arrivals, strict=True))[:3])
        return Outcome(
            arrived_at=arrived_at,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            cached_tokens=self._cached_tokens,
            first_token_s=self._first_token_at - arrived_at,
            total_s=self._ended_at - arrived_at,
            targets=Targets.settle(self._blueprint.routing, self._blueprint.engine.profile),
            headcounts=self._fleet.headcounts,
            duration_s=self._clock.now,
            gpus_per_group=self._settings.num_ranks,
        )

    def _arrive(self, number: int) -> None:
        if number + 1 < len(self._arrivals):
            self._clock.call_at(self._arrivals[number + 1].at_s, self._arrive, number + 1)
        arrival, router = self._arrivals[number], self._random.randrange(len(self._num_open))
        self._num_open[router] += 1
        is_too_long = arrival.prompt_tokens + arrival.output_tokens > self._max_seq_len
        if is_too_long or self._num_open[router] > self._settings.max_open_requests:
            self._end(router)
        else:
            visit = Visit(number, arrival, self._blueprint.block_size, router)
            self._route(visit, visit.make_demand())

    def _route(self, visit: Visit, demand: Demand) -> None:
        try:
            booking = self._fleet.routers[visit.router].route(demand, self._clock.now)
        except ServingError:
            self._end(visit.router)
            return
        if booking is None:
            self._fleet.waiting.append(partial(self._route, visit, demand))
        else:
            self._clock.call_later(HOP_S, self._call, visit, demand, booking)

    def _call(self, visit: Visit, demand: Demand, booking: Booking) -> None:
        group, sequence = self._fleet.ready.get(booking.group), visit.make_sequence(demand.first)
        if not (group and group.take(sequence, booking.ticket, partial(self._on_output, visit, booking))):
            self._clock.call_later(HOP_S, self._fleet.routers[visit.router].release, booking)
            self._clock.call_later(HOP_S, self._route, visit, demand)

    def _on_output(self, visit: Visit, booking: Booking, output: Output) -> None:
        if output.admission:
            self._cached_tokens[visit.number] = output.admission.cached_tokens
            self._first_token_at[visit.number] = self._clock.now + HOP_S
        if output.finished:
            self._ended_at[visit.number] = self._clock.now + HOP_S
            self._fleet.routers[visit.router].release(booking)
            self._end(visit.router)

    def _end(self, router: int) -> None:
        self._num_open[router] -= 1
        self._num_left -= 1
        if self._on_end:
            self._on_end()


def _choose_block_size(trace: Trace) -> int:
    """With no prefixes to share, large blocks only save the simulation's time."""
    mean = sum(each.prompt_tokens + each.output_tokens for each in trace.arrivals) // len(trace.arrivals)
    return max(1, mean // _BLOCKS_PER_REQUEST // BLOCK_SIZE) * BLOCK_SIZE
