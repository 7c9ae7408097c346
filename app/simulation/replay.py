"""Plays a trace to a simulated fleet."""

import gc
import itertools
import random
from collections.abc import Callable

import numpy as np

from stopline.app.graph.settings import Settings
from stopline.app.simulation.clock import VirtualClock
from stopline.app.simulation.dispatcher import Dispatcher
from stopline.app.simulation.fleet import VirtualFleet
from stopline.app.simulation.group import GroupTemplate
from stopline.app.simulation.outcome import Outcome, PoolHistory
from stopline.app.simulation.request import VirtualRequest
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE
from stopline.deployments.engine.selection import GPU_BATCH_SIZE
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.fleet.routing import Router
from stopline.deployments.fleet.scaling.rules import ScalingRules
from stopline.deployments.fleet.scaling.scaler import Scaler
from stopline.deployments.fleet.timing.targets import Targets
from stopline.deployments.fleet.traces.trace import Trace
from stopline.deployments.messages.config import RoutingConfig

MakeRouter = Callable[[RoutingConfig, int], Router]  # from the settings and a seed
OnEnd = Callable[[bool], object]  # with whether the request kept the targets

_BLOCKS_PER_REQUEST = 16  # at least, so that rounding up to whole blocks wastes little of the cache
_NONE = ScalingRules(0, 0, None, 0, 0)
_COLLECT_AFTER = 200_000  # new objects. Each collection walks every open request's tokens


def simulate(
    trace: Trace,
    settings: Settings,
    make_router: MakeRouter = Router,
    num_routers: int = 1,
    on_end: OnEnd | None = None,
    make_scaler: Callable[[ScalingRules], Scaler] = Scaler,
) -> Outcome:
    """The same arguments give the same outcome. To give up early, raise from `on_end`."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_COLLECT_AFTER)
    try:
        return _Replay(trace, settings, make_router, num_routers, on_end, make_scaler).run()
    finally:
        gc.set_threshold(*thresholds)


def settle_engine(settings: Settings) -> SimulatedConfig:
    engine = settings.part(SimulatedConfig)
    is_given = "max_batch_size" in settings.model_fields_set
    return engine if is_given else engine.model_copy(update={"max_batch_size": GPU_BATCH_SIZE})


def settle_targets(settings: Settings) -> Targets:
    return Targets.settle(settings.part(RoutingConfig), settings.part(SimulatedConfig).profile)


def find_max_seq_len(settings: Settings) -> int:
    kv_tokens = settings.part(SimulatedConfig).profile.kv_tokens
    return min(kv_tokens, settings.max_seq_len or kv_tokens)


class _Replay:
    """Stands for the clients and the ingress."""

    def __init__(
        self,
        trace: Trace,
        settings: Settings,
        make_router: MakeRouter,
        num_routers: int,
        on_end: OnEnd | None,
        make_scaler: Callable[[ScalingRules], Scaler],
    ) -> None:
        engine, routing = settle_engine(settings), settings.part(RoutingConfig)
        self._arrivals = trace.arrivals
        self._settings = settings
        self._targets, self._max_seq_len = settle_targets(settings), find_max_seq_len(settings)
        self._block_size = trace.block_size or _choose_block_size(trace)
        self._on_end = on_end
        self._clock = clock = VirtualClock()
        self._random = random.Random(0)
        template, seeds = GroupTemplate(engine, routing, self._block_size), itertools.count()
        self._decoders = VirtualFleet(template, make_scaler(ScalingRules.of(settings)), clock)
        prefill = settings.for_prefill()
        self._readers = VirtualFleet(
            template, make_scaler(ScalingRules.of(prefill) if prefill else _NONE), clock
        )
        self._dispatchers = [
            Dispatcher(
                self._decoders, self._readers, lambda: make_router(routing, next(seeds)), clock, self._end
            )
            for _ in range(num_routers)
        ]
        self._num_left = len(trace.arrivals)
        self._results = np.zeros((len(trace.arrivals), 3))

    def run(self) -> Outcome:
        self._clock.call_at(self._arrivals[0].at_s, self._arrive, 0)
        self._clock.run_until(lambda: not self._num_left)
        arrived_at, prompt_tokens, output_tokens = np.array([each[:3] for each in self._arrivals]).T
        cached_tokens, first_token_at, ended_at = self._results.T
        num_ranks = self._settings.num_ranks
        return Outcome(
            arrived_at=arrived_at,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            cached_tokens=cached_tokens,
            first_token_s=first_token_at - arrived_at,
            total_s=ended_at - arrived_at,
            targets=self._targets,
            decoders=PoolHistory(self._decoders.counts, num_ranks),
            readers=PoolHistory(self._readers.counts, num_ranks),
            duration_s=self._clock.now,
        )

    def _arrive(self, number: int) -> None:
        if number + 1 < len(self._arrivals):
            self._clock.call_at(self._arrivals[number + 1].at_s, self._arrive, number + 1)
        arrival, dispatcher = self._arrivals[number], self._random.choice(self._dispatchers)
        request = VirtualRequest(number, arrival, self._block_size, self._max_seq_len)
        is_too_long = arrival.prompt_tokens + arrival.output_tokens > self._max_seq_len
        if is_too_long or dispatcher.num_open >= self._settings.max_open_requests:
            self._end(request)
        else:
            dispatcher.answer(request)

    def _end(self, request: VirtualRequest) -> None:
        self._results[request.number] = request.cached_tokens, request.first_token_at, request.ended_at
        self._num_left -= 1
        if self._on_end:
            arrival, (first_token_s, token_s) = request.arrival, self._targets
            is_prompt = request.first_token_at - arrival.at_s <= first_token_s
            self._on_end(
                is_prompt
                and request.ended_at - request.first_token_at <= token_s * (arrival.output_tokens - 1)
            )


def _choose_block_size(trace: Trace) -> int:
    """With no prefixes to share, large blocks only save the simulation's time."""
    mean = sum(each.prompt_tokens + each.output_tokens for each in trace.arrivals) // len(trace.arrivals)
    return max(1, mean // _BLOCKS_PER_REQUEST // BLOCK_SIZE) * BLOCK_SIZE
