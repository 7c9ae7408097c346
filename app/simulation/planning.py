"""Searches for the fewest groups that keep the targets, by simulating fleets."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from stopline.app.graph.settings import Settings
from stopline.app.simulation.outcome import Outcome
from stopline.app.simulation.replay import find_max_seq_len, settle_engine, settle_targets, simulate
from stopline.deployments.fleet.routing import Router
from stopline.deployments.fleet.traces.trace import Trace
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.messages.reports import StepLoad

MAX_GROUPS = 1024

_LEAST_SCALED_S = 1200  # a shorter trace says little of a scaler that waits for minutes
_WORTH_SCALING = 0.9  # of the fixed fleet's GPU-hours


class Layout(NamedTuple):
    """Its fields are settings."""

    min_replicas: int
    max_replicas: int
    prefill_replicas: int = 0

    def __str__(self) -> str:
        if self.prefill_replicas:
            return f"{self.min_replicas} decoding + {self.prefill_replicas} prefill"
        if self.min_replicas < self.max_replicas:
            return f"{self.min_replicas} to {self.max_replicas} groups"
        return f"{self.min_replicas} group{'s' * (self.min_replicas > 1)}"


class Plan(NamedTuple):
    tried: list[Layout]
    held: dict[Layout, Outcome]
    mixed: Layout  # the fewest groups that each do everything
    split: Layout | None  # if that takes fewer
    scaled: Layout | None  # if that takes fewer GPU-hours


class _Needs(NamedTuple):
    """With one ideal cache, and no request in another's way."""

    reading_s: float
    decoding_s: float
    too_long: float  # these are shares of the requests
    too_late: float
    too_slow: float
    possible: float


class _MissedError(Exception):
    pass


Progress = Callable[
    [Layout], AbstractContextManager[Callable[[], object]]
]  # its value is told of each request


class FleetSearch:
    def __init__(
        self, trace: Trace, settings: Settings, share: float, num_routers: int, progress: Progress
    ) -> None:
        """A fleet holds if `share` of the requests keep both targets."""
        self._trace = trace
        self._settings = settings
        self._share = share
        self._num_routers = num_routers
        self._progress = progress
        self._needs = _count_needs(trace, settings)
        self._tried: list[Layout] = []
        self._held: dict[Layout, Outcome] = {}

    def run(self, *, may_scale: bool) -> Plan:
        """Raises `StartupError` if no fleet holds."""
        self._check_possible()
        count = self._find_fewest()
        mixed = Layout(count, count)
        may_scale = may_scale and self._trace.duration_s >= _LEAST_SCALED_S
        split, scaled = self._find_split(count), self._find_scaled(mixed) if may_scale else None
        return Plan(self._tried, self._held, mixed, split, scaled)

    def _check_possible(self) -> None:
        needs, targets = self._needs, settle_targets(self._settings)
        if needs.possible < self._share:
            max_seq_len = find_max_seq_len(self._settings)
            causes = {
                f"are longer than the {max_seq_len} tokens that a group holds": needs.too_long,
                f"take over first_token_target_s={targets.first_token_s:g} to read": needs.too_late,
                f"get their tokens more slowly than token_target_s={targets.token_s:g}": needs.too_slow,
            }
            cause = max(causes, key=causes.__getitem__)
            raise StartupError(f"no fleet would do: even alone, {causes[cause]:.0%} of the requests {cause}")

    def _find_fewest(self) -> int:
        """From a guess, in steps that double until the answer is enclosed, and then by halves."""
        most = min(self._settings.max_replicas or MAX_GROUPS, len(self._trace.arrivals))
        guess = 1.3 * (self._needs.reading_s + self._needs.decoding_s) / max(1, self._trace.duration_s)
        count = min(max(1, math.ceil(guess)), most)
        too_few, enough, stride = 0, most + 1, max(1, count // 8)
        while enough - too_few > 1:
            if self._try(Layout(count, count)):
                enough = count
            else:
                too_few = count
            if enough > most:
                count = min(count + stride, most)
            else:
                count = (too_few + enough) // 2 if too_few else max(count - stride, 1)
            stride *= 2
        if enough > most:
            advice = (
                "raise max_replicas or the targets" if most == self._settings.max_replicas else "raise them"
            )
            raise StartupError(f"even {Layout(most, most)} would not keep the targets: {advice}")
        return enough

    def _find_split(self, num_mixed: int) -> Layout | None:
        needs, best = self._needs, None
        if not (needs.reading_s and self._settings.prefix_caching):
            return None
        reading = needs.reading_s / (needs.reading_s + needs.decoding_s)
        stride = max(1, num_mixed // 16)
        for total in range(num_mixed - stride, 1, -stride):
            # Decoding groups also pay for each step, and read what is short.
            guess, spread = round(0.8 * total * reading), max(1, total // 8)
            guesses = guess, guess - spread, guess + spread
            counts = dict.fromkeys(min(max(each, 1), total - 1) for each in guesses)
            layouts = (Layout(total - each, total - each, each) for each in counts)
            if (found := next(filter(self._try, layouts), None)) is None:
                break
            best = found
        return best

    def _find_scaled(self, mixed: Layout) -> Layout | None:
        count, fixed = mixed.min_replicas, self._held[mixed]
        most = self._settings.max_replicas or count + math.ceil(count / 4)
        for fewest in sorted({1, math.ceil(count / 2)} - {count}):
            if outcome := self._try(layout := Layout(fewest, most)):
                return layout if outcome.gpu_hours < _WORTH_SCALING * fixed.gpu_hours else None
        return None

    def _try(self, layout: Layout) -> Outcome | None:
        num_spare = (1 - self._share) * len(self._trace.arrivals) + 1e-6
        update = layout._asdict() | {"max_prefill_replicas": None}
        self._tried.append(layout)
        with self._progress(layout) as advance:

            def on_end(is_within: bool) -> None:
                nonlocal num_spare
                advance()
                if (num_spare := num_spare - (not is_within)) < 0:
                    raise _MissedError

            with suppress(_MissedError):
                settings = self._settings.model_copy(update=update)
                self._held[layout] = simulate(self._trace, settings, Router, self._num_routers, on_end)
        return self._held.get(layout)


def _count_needs(trace: Trace, settings: Settings) -> _Needs:
    engine, targets, max_seq_len = (
        settle_engine(settings),
        settle_targets(settings),
        find_max_seq_len(settings),
    )
    model, base_s = engine.profile, engine.profile.base_ms / 1000
    seen: set[int] = set()
    reading_s = decoding_s = 0.0
    faults = [0, 0, 0, 0]
    for _, prompt, output, prefix_ids in trace.arrivals:
        cached = min(len(seen.intersection(prefix_ids)) * (trace.block_size or 0), prompt - 1)
        seen.update(prefix_ids if engine.prefix_caching else ())
        read_s = model.price_s(*StepLoad.of([(cached, prompt)], ()))
        read_s += base_s * math.ceil((prompt - cached) / engine.batch_tokens)
        token_s = model.price_s(0, 0, 1, prompt + output / 2)
        places = max(1, min(engine.max_batch_size, model.kv_tokens / (prompt + output)))
        reading_s += read_s - base_s
        decoding_s += (output - 1) * (token_s + base_s / places)
        is_slow = output > 1 and base_s + token_s > targets.token_s
        found = prompt + output > max_seq_len, read_s > targets.first_token_s, is_slow
        faults = [count + each for count, each in zip(faults, (*found, not any(found)), strict=True)]
    return _Needs(reading_s, decoding_s, *(each / len(trace.arrivals) for each in faults))
