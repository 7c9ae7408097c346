"""What a replica tells the scaler: the work that it was asked for, priced by its own step model."""

from dataclasses import dataclass
from typing import NamedTuple

from stopline.deployments.fleet.step_model import StepModel
from stopline.deployments.fleet.targets import Targets
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.reports import GroupReport, StepLoad

SAMPLE_EVERY_S = 1.0

# A target that an idle group barely keeps would take any number of groups. It counts as this much more.
_LEAST_ROOM = 1.25


class WorkSample(NamedTuple):
    """Since the replica's last one. Each field adds up over time and over replicas."""

    open_s: float = 0.0  # for which requests were open. It is all that a replica without a step model gives
    unpriced_open_s: float = 0.0  # the same, of a group that has no step model, over its `max_batch_size`
    arrived: int = 0
    begun: int = 0  # got their first token
    missed: int = 0  # a target that they would have kept on an idle group
    prefill_s: float = 0.0  # of those that arrived
    slack_s: float = 0.0  # for which those could wait, and still keep the first token's target
    streams_s: float = 0.0  # of a group's time that the work takes if streams are to keep their target
    places_s: float = 0.0  # the same, if batches are as full as their size and the KV cache allow
    answers_s: float = 0.0  # that the tokens generated may take, at their target


@dataclass(slots=True)
class _Awaited:
    prefill: StepLoad
    arrived_at: float
    begun_at: float | None = None
    is_late: bool = False


class WorkMeter:
    """Follows one group's sequences. Leave out those that take only spare capacity."""

    def __init__(self, config: RoutingConfig) -> None:
        self.config = config
        self._open: dict[int, _Awaited] = {}
        self._arrived: list[StepLoad] = []
        self._first_tokens: list[tuple[_Awaited, float]] = []  # with how long each took
        self._streams: list[tuple[_Awaited, float]] = []  # with the mean time for a later token
        self._decoded = 0, 0

    def arrive(self, sequence_id: int, cached_tokens: int, length: int, now: float) -> None:
        self._open[sequence_id] = each = _Awaited(StepLoad.count([(cached_tokens, length)], [length]), now)
        self._arrived.append(each.prefill)

    def begin(self, sequence_id: int, now: float) -> None:
        if each := self._open.get(sequence_id):
            each.begun_at = now
            self._first_tokens.append((each, now - each.arrived_at))

    def end(self, sequence_id: int, num_tokens: int, now: float) -> None:
        """Unknown ids are fine."""
        each = self._open.pop(sequence_id, None)
        if each and each.begun_at is not None and num_tokens > 1:
            self._streams.append((each, (now - each.begun_at) / (num_tokens - 1)))

    def sample(self, open_s: float, report: GroupReport) -> WorkSample:
        arrived, first_tokens, streams = self._arrived, self._first_tokens, self._streams
        self._arrived, self._first_tokens, self._streams = [], [], []
        tokens, context = self._count_decoded(report)
        info = report.info
        if not report.prices:
            return WorkSample(open_s, open_s / info.max_batch_size)
        model = StepModel.from_prices(report.prices)
        base_s, targets = model.base_ms / 1000, Targets.settle(self.config, model)

        def read_s(load: StepLoad) -> float:
            steps = load.prefill_tokens // info.max_batch_tokens
            return model.price_s(load.prefill_tokens, load.attended_pairs, 0, 0) + steps * base_s

        missed = 0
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
            open_s=open_s,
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
