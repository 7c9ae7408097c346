"""What a replica tells the scaler: the work that it was asked for, priced by its own step model."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stopline.deployments.fleet.reporter import Reporter
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.fleet.timing.targets import Targets
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.reports import GroupReport, StepLoad

SAMPLE_EVERY_S = 1.0

# A target that an idle group barely keeps would take any number of groups. It counts as this much more.
_LEAST_ROOM = 1.25


class WorkSample(NamedTuple):
    """Since the replica's last one."""

    span_s: float
    open_s: float = 0.0  # for which requests were open. It is all that a replica without a step model gives
    most_open: float = 0  # sequences at once
    arrived: float = 0
    begun: float = 0  # got their first token
    missed: float = 0  # a target that they would have kept on an idle group
    prefill_s: float = 0.0  # of those that arrived
    slack_s: float = 0.0  # for which those could wait, and still keep the first token's target
    streams_s: float = 0.0  # of a group's time that the work takes if streams are to keep their target
    places_s: float = 0.0  # the same, if batches are as full as their size and the KV cache allow
    answers_s: float = 0.0  # that the tokens generated may take, at their target
    paused: float = 0  # groups that hold their calls, which are then no sign of load


def merge_samples(by_replica: Iterable[list[WorkSample]], span_s: float) -> WorkSample:
    """Each replica's rates over `span_s`. Two samples that happen to come together are thus no burst."""
    totals = [0.0] * len(WorkSample._fields)
    for samples in by_replica:
        own = WorkSample(*map(sum, zip(*samples, strict=True))) if len(samples) > 1 else samples[0]
        share = span_s / own.span_s
        most_open = totals[2] + max(each.most_open for each in samples)
        totals = [total + share * amount for total, amount in zip(totals, own, strict=True)]
        totals[2] = most_open
    return WorkSample(span_s, *totals[1:])


@dataclass(slots=True)
class _Awaited:
    prefill: StepLoad
    arrived_at: float
    begun_at: float | None = None
    is_late: bool = False


class WorkMeter:
    """A reporter's `watcher`."""

    def __init__(self, config: RoutingConfig, clock: Callable[[], float]) -> None:
        self.config = config
        self._clock = clock
        self._open: dict[int, _Awaited] = {}
        self._arrived: list[StepLoad] = []
        self._first_tokens: list[tuple[_Awaited, float]] = []  # with how long each took
        self._streams: list[tuple[_Awaited, float]] = []  # with the mean time for a later token
        self._decoded = 0, 0
        self._most_open = self._num_refused = 0

    def arrive(self, sequence_id: int, cached_tokens: int, length: int) -> None:
        self._open[sequence_id] = each = _Awaited(
            StepLoad.of([(cached_tokens, length)], [length]), self._clock()
        )
        self._arrived.append(each.prefill)
        self._most_open = max(self._most_open, len(self._open))

    def refuse(self, count: int) -> None:
        """Requests that a router turned away. They are taken to be like those that came."""
        self._num_refused += count

    def begin(self, sequence_id: int) -> None:
        if each := self._open.get(sequence_id):
            each.begun_at = now = self._clock()
            self._first_tokens.append((each, now - each.arrived_at))

    def end(self, sequence_id: int, num_tokens: int) -> None:
        """Unknown ids are fine."""
        each = self._open.pop(sequence_id, None)
        if each and each.begun_at is not None and num_tokens > 1:
            self._streams.append((each, (self._clock() - each.begun_at) / (num_tokens - 1)))

    def sample(self, span_s: float, open_s: float, reporter: Reporter) -> WorkSample | None:
        """None if the group was idle. Calls were open for `open_s`, flex ones included."""
        if not open_s and reporter.info.is_open:
            return None
        report = reporter.status()
        if flex := report.load.flex:
            open_s *= len(self._open) / (len(self._open) + flex)
        arrived, first_tokens, streams = self._arrived, self._first_tokens, self._streams
        self._arrived, self._first_tokens, self._streams = [], [], []
        tokens, context = self._count_decoded(report)
        info = report.info
        refused, self._num_refused = self._num_refused if arrived else 0, 0
        arrived += itertools.islice(itertools.cycle(arrived.copy()), refused)
        most_open, self._most_open = self._most_open + refused, len(self._open)
        if not info.is_open:
            return WorkSample(span_s, paused=1)
        if not report.prices:
            return WorkSample(span_s, open_s)
        model = StepModel.from_prices(report.prices)
        base_s, targets = model.base_ms / 1000, Targets.settle(self.config, model)

        def read_s(load: StepLoad) -> float:
            steps = load.prefill_tokens // info.max_batch_tokens
            return model.price_s(load.prefill_tokens, load.attended_pairs, 0, 0) + steps * base_s

        missed = refused
        for each, taken_s in first_tokens:
            each.is_late = taken_s > max(targets.first_token_s, _LEAST_ROOM * (read_s(each.prefill) + base_s))
            missed += each.is_late
        for each, taken_s in streams:
            alone_s = base_s + model.price_s(0, 0, 1, each.prefill.context_tokens)
            missed += not each.is_late and taken_s > max(targets.token_s, _LEAST_ROOM * alone_s)

        prefills_s = [read_s(each) for each in arrived]
        work_s = sum(prefills_s) + model.price_s(0, 0, tokens, context)
        # Each step costs `base_s` whatever it holds, so the question is how few steps would do.
        token_s = max(targets.token_s, _LEAST_ROOM * base_s)
        fewest_steps = max(tokens / info.max_batch_size, context / info.kv_tokens if info.kv_tokens else 0)
        return WorkSample(
            span_s=span_s,
            open_s=open_s,
            most_open=most_open,
            arrived=len(arrived),
            begun=len(first_tokens),
            missed=missed,
            prefill_s=sum(prefills_s),
            slack_s=sum(max(0, targets.first_token_s - each - base_s) for each in prefills_s),
            streams_s=work_s / (1 - base_s / token_s) if tokens else work_s,
            places_s=work_s + fewest_steps * base_s,
            answers_s=tokens * token_s,
        )

    def _count_decoded(self, report: GroupReport) -> tuple[float, float]:
        """The tokens generated since the last sample, and their contexts together."""
        total, load = report.total.load, report.load
        (tokens, context), self._decoded = self._decoded, (total.decode_sequences, total.context_tokens)
        share = load.running / (load.running + load.flex) if load.flex else 1
        return share * (total.decode_sequences - tokens), share * (total.context_tokens - context)
