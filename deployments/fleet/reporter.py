"""A group's account of itself for the routers: its load, its cache and its step model. It has no clock."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from stopline.deployments.fleet.timing.slack import NUM_BUCKETS, count_stream, count_sure_tokens
from stopline.deployments.fleet.timing.step_fit import StepFit
from stopline.deployments.messages import EngineStats, SequenceRequest, Step
from stopline.deployments.messages.reports import GroupInfo, GroupLoad, GroupReport, StepLoad, Ticket, Timing

REPORT_EVERY_S = 0.02  # at most, and only while there is news
OUTBID = "outbid"  # the code of the "overloaded" failure by which a group has a router choose again

_STALE_AFTER_S = 0.25  # of steps that only decode
_PRIOR_ANSWER_TOKENS = 256
_ANSWER_MEMORY = 0.99  # of what earlier answers showed, at each new one


class SequenceObserver(Protocol):
    """Is told of each sequence that is not flex. It may get the ids of others, and must pass over them."""

    def arrive(self, sequence_id: int, cached_tokens: int, length: int) -> None: ...

    def refuse(self, count: int) -> None: ...

    def begin(self, sequence_id: int) -> None: ...

    def end(self, sequence_id: int, num_tokens: int) -> None: ...


@dataclass(slots=True)
class _Open:
    length: int  # as it came
    cached_tokens: int
    max_tokens: int  # that are left to it
    keys: list[int]
    is_flex: bool
    num_made: int = 0
    has_begun: bool = False
    began_at_s: float = 0.0  # in the time of the group's steps


def count_prefills(
    sequences: Iterable[SequenceRequest], cached_tokens: int
) -> Iterable[tuple[SequenceRequest, int, int]]:
    """Each sequence of a call, with where its prefill starts and ends. Choices share their prompt's."""
    previous = None
    for sequence in sequences:
        length = len(sequence.prompt_ids) + len(sequence.output_ids)
        if previous is not None:
            cached_tokens = len(previous) if sequence.prompt_ids is previous else 0
        previous = sequence.prompt_ids
        yield sequence, max(0, min(cached_tokens, length - 1)), length


class Reporter:
    """Tell it of every sequence and step. Send each `report` to every router, and a newcomer a `snapshot`."""

    def __init__(self, info: GroupInfo, on_news: Callable[[], None] = lambda: None) -> None:
        self.info = info
        self.watcher: SequenceObserver | None = None
        self.has_news = False
        self._on_news = on_news
        self._number = 0
        self._fit = StepFit()
        self._total = [0, 0, 0, 0, 0]  # the load of all steps, and their number
        self._busy_s = self._stale_at_s = 0.0
        self._stats = EngineStats()
        self._received: dict[int, int] = {}
        self._open: dict[int, _Open] = {}
        self._num_waiting = 0
        self._token_target_s = 0.0
        self._waiting_tokens = self._waiting_pairs = 0  # of the whole prefills of those that wait
        self._done_tokens = self._done_pairs = 0  # of the same
        self._answer_tokens, self._answer_ends = float(_PRIOR_ANSWER_TOKENS), 1.0
        # An open sequence's prefixes count as held, since they will be before any later prompt starts.
        self._cached: set[int] = set()
        self._promised: dict[int, int] = {}  # to how many sequences
        self._reported: set[int] = set()
        self._changed: set[int] = set()

    def describe(self, **changes: Any) -> None:
        """Changes fields of `info`."""
        self.info = replace(self.info, **changes)
        self._note_news()

    def forget_cache(self) -> None:
        """For a group whose backend is new."""
        self._changed |= self._cached
        self._cached = set()
        self.describe(adapters=())

    def accept(self, ticket: Ticket | None, sequences: Mapping[int, SequenceRequest]) -> bool:
        """Counts a call's sequences, by the ids that their outputs will have.

        False if other routers have filled the group since this one chose it: report at once, and have it
        choose again. With no ticket, the sequences go on from cached ones, as a search's rounds do.
        """
        self._note_news()
        if ticket is not None:
            self._received[ticket.router] = ticket.number
            self._token_target_s = ticket.token_target_s
            if self.watcher:
                self.watcher.refuse(ticket.num_refused)
            if self._is_outbid(ticket):
                return False
        keys = ticket.keys if ticket else []
        for key in keys:
            self._promised[key] = self._promised.get(key, 0) + 1
        self._changed.update(keys)
        prefills = count_prefills(sequences.values(), ticket.cached_tokens if ticket else 2**62)
        for sequence_id, (sequence, start, end) in zip(sequences, prefills, strict=True):
            max_tokens = sequence.max_tokens - len(sequence.output_ids)
            self._open[sequence_id] = each = _Open(end, start, max_tokens, keys, sequence.queue_key.is_flex)
            self._count_waiting(each, 1)
            if self.watcher and not each.is_flex:
                self.watcher.arrive(sequence_id, start, end)
            keys = []
        return True

    def remove(self, sequence_id: int, *, has_ended: bool = False) -> None:
        """For one whose last output will not come. It `has_ended` if it met a stop. Unknown ids are fine."""
        if (each := self._open.pop(sequence_id, None)) is None:
            return
        self._note_news()
        if self.watcher:
            self.watcher.end(sequence_id, each.num_made)
        if not each.has_begun:
            self._count_waiting(each, -1)
        elif each.max_tokens > 1 and not each.is_flex:
            # Answers that were cut short add length but no end, which is how to average censored lives.
            self._answer_tokens = self._answer_tokens * _ANSWER_MEMORY + each.num_made
            is_whole = has_ended and each.num_made < each.max_tokens
            self._answer_ends = max(self._answer_ends * _ANSWER_MEMORY + is_whole, 0.01)
        for key in each.keys:
            if count := self._promised.pop(key) - 1:
                self._promised[key] = count
        self._changed.update(each.keys)

    def forget_router(self, router: int) -> None:
        self._received.pop(router, None)

    def on_step(self, step: Step) -> None:
        self._stats = stats = step.stats
        if (
            stats.block_size
            and (kv_tokens := stats.block_size * stats.kv_blocks_total) != self.info.kv_tokens
        ):
            self.describe(kv_tokens=kv_tokens)
        for timing in step.timings:
            self._count_steps(timing)
        for key, is_held in step.cache.items():
            (self._cached.add if is_held else self._cached.discard)(key)
        if step.cache:
            self._changed.update(step.cache)
            self._note_news()
        if step.adapters is not None:
            self.describe(adapters=step.adapters[0], adapter_load_s=step.adapters[1])
        if lending := step.lending:
            self.describe(fetch_token_s=lending.token_s, lends_prefixes=lending.terms is not None)
        for output in step.outputs:
            if (each := self._open.get(output.sequence)) is None or output.loan:
                continue
            each.num_made += len(output.token_ids)
            if not each.has_begun:
                if self.watcher:
                    self.watcher.begin(output.sequence)
                self._begin(each, output.admission.cached_tokens if output.admission else each.length)
            if output.finished or output.failure:
                self.remove(output.sequence, has_ended=output.finished)

    def report(self) -> GroupReport:
        self._number += 1
        self.has_news = False
        self._stale_at_s = self._busy_s + (_STALE_AFTER_S if self._total[4] > 3 else 0)
        held = {key for key in self._changed if key in self._cached or key in self._promised}
        stored, removed = held - self._reported, (self._changed - held) & self._reported
        self._reported |= stored
        self._reported -= removed
        self._changed.clear()
        return self._make_report(list(stored), list(removed), is_snapshot=False)

    def snapshot(self) -> GroupReport:
        """The next `report` follows it."""
        return self._make_report(list(self._reported), [], is_snapshot=True)

    def status(self) -> GroupReport:
        """All but the cache, for those who do not route."""
        return self._make_report([], [], is_snapshot=False)

    def _make_report(self, stored: list[int], removed: list[int], is_snapshot: bool) -> GroupReport:
        model, stats = self._fit.model, self._stats
        num_made = sum(each.num_made for each in self._open.values() if not each.is_flex)
        load = GroupLoad(
            waiting=self._num_waiting,
            prefill_tokens=self._count_prefill_tokens(),
            attended_pairs=max(0, self._waiting_pairs - max(0, self._done_pairs)),
            answer_tokens=(self._answer_tokens + num_made) / self._answer_ends,
        )
        if self._open and stats.kv_blocks_total:
            load.kv_tokens_used = self.info.kv_tokens * stats.kv_blocks_used // stats.kv_blocks_total
        usual = int(load.answer_tokens)
        for each in self._open.values():
            if each.is_flex:
                load.flex += 1
                continue
            if (num_left := each.max_tokens - each.num_made) < load.fewest_tokens_left:
                load.fewest_tokens_left = num_left
            load.tokens_left += num_left if num_left < usual else usual
            if each.has_begun:
                load.running += 1
                load.running_context += each.length + each.num_made
            else:
                load.waiting_context += each.length
        if model and self._token_target_s and self._open:
            step_s = model.predict_s(StepLoad(0, 0, load.running, load.running_context))
            load.slack = self._count_slack(step_s, count_sure_tokens(load.answer_tokens))
        return GroupReport(
            number=self._number,
            is_snapshot=is_snapshot,
            info=self.info,
            load=load,
            prices=model.prices if model else None,
            total=Timing(StepLoad(*self._total[:4]), self._busy_s, self._total[4]),
            received=dict(self._received),
            stored=stored,
            removed=removed,
        )

    def _count_slack(self, step_s: float, num_sure: int) -> list[int]:
        buckets = [0] * NUM_BUCKETS
        for each in self._open.values():
            if not each.is_flex:
                spent_s = self._busy_s - each.began_at_s if each.has_begun else 0.0
                num_left = min(each.max_tokens - each.num_made, num_sure)
                count_stream(buckets, self._token_target_s, step_s, each.num_made, spent_s, num_left)
        return buckets

    def _note_news(self) -> None:
        if not self.has_news:
            self.has_news = True
            self._on_news()

    def _count_prefill_tokens(self) -> int:
        return max(0, self._waiting_tokens - max(0, self._done_tokens))

    def _is_outbid(self, ticket: Ticket) -> bool:
        most_tokens, most_open = ticket.max_prefill_tokens, ticket.max_sequences
        return (most_tokens is not None and self._count_prefill_tokens() > most_tokens) or (
            most_open is not None and sum(not each.is_flex for each in self._open.values()) > most_open
        )

    def _count_steps(self, timing: Timing) -> None:
        load, total = timing.load, self._total
        self._fit.add(timing)
        self._busy_s += timing.seconds
        for place, count in enumerate((*load, timing.steps)):
            total[place] += count
        if self._busy_s > self._stale_at_s:
            self._note_news()
        if load.prefill_tokens and self._num_waiting:
            self._done_tokens = min(self._done_tokens + load.prefill_tokens, self._waiting_tokens)
            self._done_pairs = min(self._done_pairs + load.attended_pairs, self._waiting_pairs)
            self._note_news()

    def _begin(self, each: _Open, cached_tokens: int) -> None:
        each.has_begun, each.began_at_s = True, self._busy_s
        self._note_news()
        done = StepLoad.of([(min(cached_tokens, each.length), each.length)], ())
        if not each.is_flex:  # below zero for a moment, if a backend's timings come after its tokens
            self._done_tokens -= done.prefill_tokens
            self._done_pairs -= done.attended_pairs
        self._count_waiting(each, -1)

    def _count_waiting(self, each: _Open, sign: int) -> None:
        if each.is_flex:
            return
        work = StepLoad.of([(each.cached_tokens, each.length)], ())
        self._num_waiting += sign
        self._waiting_tokens += sign * work.prefill_tokens
        self._waiting_pairs += sign * work.attended_pairs
        if not self._num_waiting:
            self._done_tokens = self._done_pairs = 0
