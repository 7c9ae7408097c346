"""What one router knows of one group: its last report, and what the router has sent it since."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from stopline.deployments.fleet.prefixes import hash_prefixes, make_mask, salt_seed
from stopline.deployments.fleet.timing.slack import NUM_BUCKETS, count_stream, count_sure_tokens
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.messages import SequenceRequest
from stopline.deployments.messages.reports import GroupLoad, GroupReport, StepLoad, Ticket

_SILENT_S = 2.0  # a sound group reports a call within a few hundredths of that


@dataclass
class Demand:
    """A call that needs a group. Give the same one again if a group sends it back."""

    sequences: Collection[SequenceRequest]
    model_identity: str = ""
    weights: str | None = None  # that its answer began on
    avoid: Collection[str] = ()  # groups that have failed it, to be tried last
    num_tries: int = 0
    lent_tokens: int = 0  # that a prefill group supplies, whichever group is chosen
    _masks: dict[bytes, int] = field(default_factory=dict)

    @cached_property
    def first(self) -> SequenceRequest:
        return next(iter(self.sequences))

    @cached_property
    def hashes(self) -> list[int]:
        """Of the first sequence's prefixes. A prompt that is scored or pooled finds none in a cache."""
        first = self.first
        if first.pooling or first.sampling.prompt_logprobs is not None:
            return []
        ids = first.routing_ids + first.output_ids if first.output_ids else first.routing_ids
        return hash_prefixes(ids, len(ids))

    def mask(self, cache_salt: bytes) -> int:
        if cache_salt not in self._masks:
            self._masks[cache_salt] = make_mask(salt_seed(self.first.cache_seed, cache_salt))
        return self._masks[cache_salt]


@dataclass(eq=False)
class Booking:
    """Send the call to `group` with the `ticket`, and `release` this when the call ends."""

    group: str
    ticket: Ticket
    work: StepLoad  # its prefill, and what it then adds to each step
    answer_tokens: int  # expected of each of its sequences
    adapter: str
    made_at: float
    is_flex: bool
    step_s: float


class GroupView:
    def __init__(self, name: str, snapshot: GroupReport) -> None:
        self.name = name
        self.report = snapshot
        self.model: StepModel | None = None
        self.load = GroupLoad()  # with the unreported bookings
        self._keys: set[int] = set()
        self._unreported: dict[int, Booking] = {}  # by number, oldest first
        self._booked_keys: set[int] = set()

    def update(self, report: GroupReport, router: int) -> bool:
        """False if one was missed. Its load still counts."""
        follows = report.is_snapshot or report.number == self.report.number + 1
        if report.prices and (self.model is None or report.prices != self.report.prices):
            self.model = StepModel.from_prices(report.prices)
        if report.is_snapshot:
            self._keys.clear()
        self._keys.difference_update(report.removed)
        self._keys.update(report.stored)
        self.report = report
        if self._unreported:
            received = report.received.get(router, -1)
            self._unreported = {n: each for n, each in self._unreported.items() if n > received}
        self._recount()
        return follows

    def book(self, booking: Booking) -> None:
        self._unreported[booking.ticket.number] = booking
        self._count(booking)

    def release(self, booking: Booking) -> None:
        if self._unreported.pop(booking.ticket.number, None):
            self._recount()

    def takes(self, demand: Demand) -> bool:
        info = self.report.info
        return info.model_identity == demand.model_identity and demand.weights in (None, info.weights)

    def is_silent(self, now: float) -> bool:
        return bool(self._unreported) and now - next(iter(self._unreported.values())).made_at > _SILENT_S

    def has_adapter(self, digest: str) -> bool:
        booked = self._unreported.values()
        return digest in self.report.info.adapters or any(each.adapter == digest for each in booked)

    def count_cached_keys(self, demand: Demand) -> int:
        """Caches shorten a prefix from its end, so the longest that is held is found by bisection."""
        if not (info := self.report.info).prefix_caching:
            return 0
        hashes, mask = demand.hashes, demand.mask(info.cache_salt)
        low, high = 0, len(hashes)
        while low < high:
            key = hashes[middle := (low + high) // 2] ^ mask
            if key in self._keys or key in self._booked_keys:
                low = middle + 1
            else:
                high = middle
        return low

    def _recount(self) -> None:
        self.load = copy.copy(self.report.load)
        self._booked_keys.clear()
        for booking in self._unreported.values():
            self._count(booking)

    def _count(self, booking: Booking) -> None:
        load, work = self.load, booking.work
        self._booked_keys.update(booking.ticket.keys)
        if booking.is_flex:
            load.flex += work.decode_sequences
            return
        load.waiting += work.decode_sequences
        load.waiting_context += work.context_tokens
        load.prefill_tokens += work.prefill_tokens
        load.attended_pairs += work.attended_pairs
        load.tokens_left += booking.answer_tokens * work.decode_sequences
        load.fewest_tokens_left = min(load.fewest_tokens_left, booking.answer_tokens)
        load.slack = load.slack.copy() or [0] * NUM_BUCKETS
        num_sure = min(booking.answer_tokens, count_sure_tokens(load.answer_tokens))
        count_stream(load.slack, booking.ticket.token_target_s, booking.step_s, 0, 0.0, num_sure)
