"""What an engine replica does around its scheduler: it takes calls, and reports to routers and the scaler."""

import math
from collections.abc import Callable
from typing import NamedTuple

from stopline.app.simulation.clock import VirtualClock
from stopline.app.simulation.steps import Stepper
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.fleet.reporter import REPORT_EVERY_S, Reporter
from stopline.deployments.fleet.scaling.work import WorkMeter, WorkSample
from stopline.deployments.messages import Output, Step
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.reports import GroupInfo, GroupReport, Ticket


class Blueprint(NamedTuple):
    engine: SimulatedConfig
    routing: RoutingConfig
    block_size: int


class VirtualGroup:
    def __init__(
        self,
        name: str,
        blueprint: Blueprint,
        clock: VirtualClock,
        publish: Callable[[str, GroupReport], None],
    ) -> None:
        engine = blueprint.engine
        self.name = name
        self.reporter = Reporter(
            GroupInfo(
                max_batch_size=engine.max_batch_size,
                max_batch_tokens=engine.batch_tokens,
                kv_tokens=engine.profile.kv_tokens,
                prefix_caching=engine.prefix_caching,
            )
        )
        self.on_empty: Callable[[], None] | None = None
        self._stepper = Stepper(engine, blueprint.block_size, clock, self._on_step)
        self._meter = WorkMeter(blueprint.routing)
        self._clock = clock
        self._publish = publish
        self._calls: dict[int, tuple[Sequence, Callable[[Output], None]]] = {}
        self._reported_at, self._is_report_due = -math.inf, False
        self._open_s, self._counted_at = 0.0, clock.now

    @property
    def num_open(self) -> int:
        return len(self._calls)

    def take(self, sequence: Sequence, ticket: Ticket, on_output: Callable[[Output], None]) -> bool:
        """False if it sends the call back. `on_output` gets the first output and the last."""
        if not self.reporter.accept(ticket, {sequence.id: sequence.request}):
            self._report()
            return False
        self._count_open()
        self._calls[sequence.id] = sequence, on_output
        self._meter.arrive(sequence.id, ticket.cached_tokens, len(sequence.token_ids), self._clock.now)
        self._stepper.add(sequence)
        self._report_soon()
        return True

    def sample(self) -> WorkSample | None:
        self._count_open()
        open_s, self._open_s = self._open_s, 0.0
        return self._meter.sample(open_s, self.reporter.status()) if open_s else None

    def _on_step(self, step: Step) -> None:
        self.reporter.on_step(step)
        for output in step.outputs:
            if output.admission or output.finished:
                self._pass_on(output)
        self._report_soon()

    def _pass_on(self, output: Output) -> None:
        sequence, on_output = self._calls[output.sequence]
        if output.admission:
            self._meter.begin(sequence.id, self._clock.now)
        on_output(output)
        if output.finished:
            self._meter.end(sequence.id, sequence.num_generated, self._clock.now)
            self._count_open()
            del self._calls[sequence.id]
            if self.on_empty and not self._calls:
                self.on_empty()

    def _count_open(self) -> None:
        self._open_s += len(self._calls) * (self._clock.now - self._counted_at)
        self._counted_at = self._clock.now

    def _report_soon(self) -> None:
        if self.reporter.has_news and not self._is_report_due:
            self._is_report_due = True
            self._clock.call_at(self._reported_at + REPORT_EVERY_S, self._report_when_due)

    def _report_when_due(self) -> None:
        self._is_report_due = False
        if self.reporter.has_news:
            self._report()

    def _report(self) -> None:
        self._reported_at = self._clock.now
        self._publish(self.name, self.reporter.report())
