"""Turns the work of each moment into the groups that it would take, if it divided perfectly among them."""

import math

from stopline.deployments.fleet.scaling.work import WorkSample

_BURSTS_S = (0.5, 2.0, 8.0, 32.0)
_SETTLED_S = 20.0
_MAX_BACKLOG_FACTOR = 4.0


class _Rate:
    """Of an amount a second, fading over a span that may change."""

    def __init__(self) -> None:
        self.value = 0.0

    def add(self, amount: float, span_s: float, memory_s: float) -> float:
        self.value += (amount / span_s - self.value) * -math.expm1(-span_s / memory_s)
        return self.value


class Pressure:
    """It goes by what arrives, so a queue that groups on their way will clear orders no more of them."""

    def __init__(self) -> None:
        self._bursts = [_Rate() for _ in _BURSTS_S]
        self._arrived, self._begun, self._slack, self._answers = _Rate(), _Rate(), _Rate(), _Rate()
        self._streams, self._places, self._settled = _Rate(), _Rate(), _Rate()
        self.settled = 0.0  # the groups that would just keep up, whatever the targets

    def measure(self, sample: WorkSample) -> float:
        span_s = sample.span_s
        self.settled = self._settled.add(sample.places_s, span_s, _SETTLED_S)
        arrived = self._arrived.add(sample.arrived, span_s, _SETTLED_S) + 1e-9
        begun = self._begun.add(sample.begun, span_s, _SETTLED_S) + 1e-9
        slack_s = self._slack.add(sample.slack_s, span_s, _SETTLED_S) / arrived
        answer_s = self._answers.add(sample.answers_s, span_s, _SETTLED_S) / max(arrived, begun)
        # The prompts of a burst have its length and their slack in which to be read.
        for_first_tokens = max(
            rate.add(sample.prefill_s, span_s, burst_s)
            * (length_s := max(burst_s, span_s))
            / (length_s + slack_s)
            for rate, burst_s in zip(self._bursts, _BURSTS_S, strict=True)
        )
        # A stream keeps its target on average, so what counts is the work during one answer.
        for_streams = self._streams.add(sample.streams_s, span_s, min(max(answer_s / 2, 0.5), _SETTLED_S))
        # Full groups cannot show the decoding that those who wait would do.
        backlog = min(max(arrived / begun, 1), _MAX_BACKLOG_FACTOR)
        for_places = self._places.add(
            sample.prefill_s + (sample.places_s - sample.prefill_s) * backlog, span_s, 5
        )
        return max(for_first_tokens, for_streams, for_places)
