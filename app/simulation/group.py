"""What an engine replica does around its scheduler: it takes calls, and reports to routers and the scaler."""

import math
from collections.abc import Callable
from typing import NamedTuple

from stopline.app.simulation.clock import VirtualClock
from stopline.app.simulation.fills import Supplier, VirtualFills
from stopline.app.simulation.steps import Stepper
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.fleet.reporter import REPORT_EVERY_S, Reporter
from stopline.deployments.fleet.scaling.work import SAMPLE_EVERY_S, WorkMeter, WorkSample
from stopline.deployments.messages import Output, Step
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.reports import GroupInfo, GroupReport, Ticket


class GroupTemplate(NamedTuple):
    engine: SimulatedConfig
    routing: RoutingConfig
    block_size: int

    @property
    def lends_prefixes(self) -> bool:
        """TensorRT-LLM moves only a whole prompt, once a prefill group has read it."""
        return self.engine.engine != "tensorrt"


class VirtualCall(NamedTuple):
    sequence: Sequence
    ticket: Ticket
    on_output: Callable[[Output], None]  # gets the first and the last
    supplier: Supplier | None = None
    on_start: Callable[[], None] | None = None  # once its first chunk is computed


class VirtualGroup:
    def __init__(
        self,
        name: str,
        template: GroupTemplate,
        clock: VirtualClock,
        publish: Callable[[str, GroupReport], None],
    ) -> None:
        engine = template.engine
        info = GroupInfo(
            max_batch_size=engine.max_batch_size,
            max_batch_tokens=engine.batch_tokens,
            kv_tokens=engine.profile.kv_tokens,
            prefix_caching=engine.prefix_caching,
            fetch_token_s=engine.profile.fetch_token_s,
            lends_prefixes=template.lends_prefixes,
        )
        self.name = name
        self.on_empty: Callable[[], None] | None = None
        self._meter = WorkMeter(template.routing, clock.read)
        self.reporter = Reporter(info)
        self.reporter.watcher = self._meter
        self._stepper = Stepper(engine, template.block_size, clock, self._on_step)
        self._fills = VirtualFills(self._stepper, info, clock)
        self.count_cached, self.count_held = self._stepper.count_cached, self._stepper.count_held
        self._clock = clock
        self._publish = publish
        self._calls: dict[int, VirtualCall] = {}
        self._unstarted: dict[int, Callable[[], None]] = {}
        self._reported_at, self._is_report_due = -math.inf, False
        self._open_s, self._counted_at = 0.0, clock.now

    @property
    def num_open(self) -> int:
        return len(self._calls)

    def take(self, call: VirtualCall) -> bool:
        """False if it sends the call back."""
        sequence = call.sequence
        if not self.reporter.accept(call.ticket, {sequence.id: sequence.request}):
            self._report()
            return False
        self._count_open()
        self._calls[sequence.id] = call
        if call.on_start:
            self._unstarted[sequence.id] = call.on_start
        if call.supplier:
            self._fills.add(sequence, call.supplier)
        else:
            self._stepper.add(sequence)
        self._report_soon()
        return True

    def sample(self) -> WorkSample | None:
        self._count_open()
        open_s, self._open_s = self._open_s, 0.0
        return self._meter.sample(SAMPLE_EVERY_S, open_s, self.reporter)

    def _on_step(self, step: Step) -> None:
        self.reporter.on_step(step)
        for started in [each for each in self._unstarted if self._calls[each].sequence.queued_s is not None]:
            self._unstarted.pop(started)()
        for output in step.outputs:
            if output.finished:
                self._count_open()
                self._calls.pop(output.sequence).on_output(output)
            elif output.admission:
                self._calls[output.sequence].on_output(output)
        if self.on_empty and not self._calls:
            self.on_empty()
        self._report_soon()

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
