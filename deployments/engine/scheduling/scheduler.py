"""Decides which tokens each step computes. It handles no tensors and knows nothing of sampling.

There are no prefill and decode phases. A sequence has some tokens, fewer of which are computed, and each
step lets sequences catch up, oldest first, until its budget is spent. A cached prefix counts as computed;
a preempted sequence has nothing computed; a draft is a few more tokens that may not count.

Nothing is admitted after a sequence that could not catch up. So only the youngest is ever far behind, and
a long prompt gets just the budget that the running streams leave. One that recurrent state alone holds back
counts as caught up: its remaining tokens are taken from the budget, so the next step has room for them.

Who is admitted next, and who is preempted for lack of blocks or for the next one's sake, is up to `order`.

All this holds within each tier. Flex sequences come last, get what `flex` allows, and give way to any other.
"""

import sys
import time
from collections.abc import Callable, Iterable

from stopline.deployments.engine.scheduling.batch import Capacity
from stopline.deployments.engine.scheduling.block_pool import BlockPool, hash_block
from stopline.deployments.engine.scheduling.flex import FlexBudget
from stopline.deployments.engine.scheduling.news import name_prefixes
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.side_pools import WindowPool, make_side_pools
from stopline.deployments.engine.scheduling.work import Drafter, Work
from stopline.deployments.fleet.queues.fairness import FairQueue
from stopline.deployments.fleet.queues.tiers import TieredQueue
from stopline.deployments.messages import EngineStats

# Scoring a prompt takes a row of logits for each token; this bounds their memory.
MAX_LOGITS_PER_CHUNK = 128


class Scheduler:
    def __init__(
        self,
        *,
        capacity: Capacity,
        max_batch_size: int,
        max_batch_tokens: int,
        order: FairQueue[Sequence],
        prefix_caching: bool = True,
        drafters: Iterable[Drafter] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._pool = BlockPool(capacity.num_blocks)
        self._side_pools = make_side_pools(capacity, max_batch_tokens, prefix_caching)
        self.block_size = capacity.block_size
        self._rotary_limit = capacity.rotary_limit or sys.maxsize
        self._max_batch_size = max_batch_size
        self._max_batch_tokens = max_batch_tokens
        self._prefix_caching = prefix_caching
        self.drafters = [] if capacity.num_states else list(drafters)  # state cannot forget a wrong guess
        self._order = TieredQueue(order, clock)
        self.flex = FlexBudget(clock)
        self._clock = clock
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}  # oldest first
        self._turns: dict[int, Callable[[], None]] = {}  # of those that only hold a place in line
        self._num_preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def rest_s(self) -> float:
        """For how long steps would be empty, unless a request comes."""
        is_all_flex = 0 < len(self._order.flex_items) == len(self._running) + len(self._waiting)
        return self.flex.rest_s if is_all_flex else 0.0

    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self._running),
            waiting=len(self._waiting) - len(self._turns),
            kv_blocks_used=self._pool.num_blocks - self._pool.num_available,
            kv_blocks_total=self._pool.num_blocks,
            block_size=self.block_size,
            preemptions=self._num_preemptions,
        )

    def take_cache_changes(self) -> dict[int, bool]:
        """For `Step.cache`."""
        return self._pool.take_changes()

    @property
    def pools(self) -> dict[int, BlockPool]:
        """By their layers' window, or 0. Between steps, others may take blocks to fill and publish."""
        windows = (each for each in self._side_pools if isinstance(each, WindowPool))
        return {0: self._pool} | {each.window: each.pool for each in windows}

    def hash_prefix(self, sequence: Sequence) -> list[bytes]:
        """Of the blocks that it need not compute if they are cached."""
        if self._outgrows_rotary(sequence):
            sequence.is_long, sequence.block_hashes = True, []
        num_reusable = self._hash_blocks(sequence, sequence.first_logits_position)
        return sequence.block_hashes[:num_reusable]

    def add(self, sequence: Sequence, on_turn: Callable[[], None] | None = None) -> None:
        """Queues a sequence. It must never need more than the whole cache.

        With `on_turn` it only holds a place in line. When it could start, it leaves and that is called,
        which may take the blocks that it would have had. Added again, it goes first.
        """
        if on_turn:
            self._turns[sequence.id] = on_turn
        sequence.queued_at = self._clock() - (sequence.waited_s or 0)
        self._waiting[sequence.id] = sequence
        self._order.add(sequence, sequence.request.queue_key, has_had_turn=sequence.waited_s is not None)
        if not sequence.request.queue_key.is_flex:
            self.flex.awaited.add(sequence)

    def remove(self, sequence_id: int) -> None:
        self._turns.pop(sequence_id, None)
        if sequence_id in self._running:
            self._release(self._running[sequence_id])
        if sequence := self._waiting.pop(sequence_id, None) or self._running.pop(sequence_id, None):
            self._order.remove(sequence)
            self.flex.awaited.discard(sequence)

    def schedule(self) -> list[Work]:
        """Plans a step, which must then be run: its blocks are already offered to other sequences."""
        # Any sequence may be preempted, so that comes before any has its share of the step.
        size, limit = self.block_size, 0 if self._side_pools else self._rotary_limit
        for each in list(self._running.values()):
            if (length := len(each.token_ids)) > len(each.blocks) * size or length > limit:
                self._make_room(each)
        order, batch = self._order, list[Work]()
        self._make_way(order.interactive)
        self._make_way(order.flex)
        running = [each for each in self._running.values() if each not in order.running_flex]
        budget = self._fill(batch, running, order.interactive, self._max_batch_tokens)
        may_draft = len(batch)
        if budget > 0 and order.flex_items and not order.interactive.first() and self.flex.open(batch):
            budget = self._fill(batch, list(order.running_flex), order.flex, budget)
            self.flex.close(batch)
            may_draft = may_draft if self.flex.is_limited else len(batch)
        if budget >= 0:
            self._add_drafts(batch, budget, batch[may_draft:])
        return batch

    def record(self, batch: list[Work]) -> None:
        """Notes what a step computed, once its new tokens are in their sequences."""
        for work in batch:
            # A draft token that was accepted is computed already. The newest token never is.
            work.sequence.num_computed = len(work.sequence.token_ids) - 1 if work.draft else work.end
            for pool in self._side_pools if work.sequence.id in self._running else ():
                pool.settle(work.sequence)
        for drafter in self.drafters:
            drafter.record(batch)
        if self.flex.awaited:
            self.flex.note_first_tokens(batch)

    def check_integrity(self) -> None:
        self._pool.check_integrity(sequence.blocks for sequence in self._running.values())
        for pool in self._side_pools:
            pool.check_integrity(list(self._running.values()))
        assert not any(sequence.blocks for sequence in self._waiting.values())
        assert len(self._running) <= self._max_batch_size

    def _fill(
        self, batch: list[Work], running: list[Sequence], tier: FairQueue[Sequence], budget: int
    ) -> int:
        """Adds a tier's work. Returns the tokens that are left, or -1 if a sequence could not catch up."""
        oldest, flex = iter(running), self.flex if tier is self._order.flex else None
        is_plain, size = not (flex or self._side_pools), self.block_size
        while (
            budget > 0
            and (not flex or flex.has_room)
            and (sequence := next(oldest, None) or self._admit(tier))
        ):
            end = len(sequence.token_ids)
            # Most of any batch: one more token of an answer, which fills no block. There is nothing to plan.
            is_decoding = sequence.num_computed == end - 1 >= len(sequence.request.prompt_ids)
            if (
                is_plain
                and is_decoding
                and (end // size <= sequence.num_published or not self._prefix_caching)
            ):
                batch.append(Work(sequence, end - 1, end, end - 1))
                budget -= 1
                continue
            end = min(
                end,
                sequence.num_computed + budget,
                sequence.first_logits_position + MAX_LOGITS_PER_CHUNK,
            )
            end = flex.take(sequence, end) if flex else end
            batch.append(work := self._plan(sequence, end))
            budget -= end - work.start
            if end < len(sequence.token_ids):
                return -1
            if work.num_logits > 1 and sum(each.num_logits - 1 for each in batch) >= MAX_LOGITS_PER_CHUNK:
                break
        return budget

    def _admit(self, tier: FairQueue[Sequence]) -> Sequence | None:
        """Starts the next in line if there is room for all the tokens that it has."""
        while (sequence := tier.first()) and (shared := self._clear_room(sequence)) is not None:
            sequence.waited_s = self._clock() - sequence.queued_at
            if (on_turn := self._turns.get(sequence.id)) is None:
                self._start(sequence, shared)
                return sequence
            self.remove(sequence.id)
            on_turn()
        return None

    def _start(self, sequence: Sequence, shared: list[int]) -> None:
        for pool in self._side_pools:
            pool.admit(sequence, len(shared), len(self._find_known(sequence)))
        self._pool.share(shared)
        sequence.blocks = shared
        sequence.num_published = len(shared)
        sequence.num_computed = len(shared) * self.block_size
        if sequence.queued_s is None:
            sequence.queued_s = sequence.waited_s
            sequence.num_cached = min(sequence.num_computed, len(sequence.request.prompt_ids))
        self._grow(sequence, len(sequence.token_ids))
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        self._order.start(sequence)

    def _clear_room(self, sequence: Sequence) -> list[int] | None:
        """`_find_room`, once flex sequences have given way to an interactive one."""
        while (shared := self._find_room(sequence)) is None:
            if sequence.request.queue_key.is_flex or not self._order.running_flex:
                break
            self._preempt(self._order.last())
        return shared

    def _find_room(self, sequence: Sequence) -> list[int] | None:
        """The cached blocks that a waiting sequence would start with, or None if it does not fit."""
        if len(self._running) == self._max_batch_size:
            return None
        shared = self._find_known(sequence)
        while not all(pool.can_resume(sequence, len(shared)) for pool in self._side_pools):
            shared.pop()
        if not all(pool.can_admit(sequence, len(shared)) for pool in self._side_pools):
            return None
        num_new = self._count_blocks(len(sequence.token_ids)) - len(shared)
        return shared if self._pool.can_take(num_new, shared) else None

    def _find_known(self, sequence: Sequence) -> list[int]:
        return self._pool.find_prefix(self.hash_prefix(sequence))

    def _outgrows_rotary(self, sequence: Sequence) -> bool:
        """All its keys change then, so it starts again."""
        return len(sequence.token_ids) > self._rotary_limit and not sequence.is_long

    def _make_room(self, sequence: Sequence) -> None:
        """Finds blocks for all its tokens by preempting, which may come to include it."""
        if sequence.id in self._running and self._outgrows_rotary(sequence):
            self._preempt(sequence)
        while sequence.id in self._running and not self._grow(sequence, len(sequence.token_ids)):
            self._preempt(self._order.last())

    def _make_way(self, tier: FairQueue[Sequence]) -> None:
        """Preempts those whose place the next in line deserves, while they keep it from starting."""
        sequence = tier.first()
        while sequence and (rival := tier.displaced_by(sequence)):
            takes_the_step = len(rival.token_ids) - rival.num_computed > self._max_batch_tokens
            if not takes_the_step and self._clear_room(sequence) is not None:
                return
            self._preempt(rival)

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        num_missing = self._count_blocks(num_tokens) - len(sequence.blocks)
        end = min(num_tokens, sequence.num_computed + self._max_batch_tokens)
        if num_missing > self._pool.num_available or not all(
            pool.has_room(sequence, end) for pool in self._side_pools
        ):
            return False
        for pool in self._side_pools:
            pool.take(sequence, end)
        for _ in range(num_missing):
            sequence.blocks.append(self._pool.take())
        return True

    def _release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.blocks)
        if sequence.request.queue_key.is_flex:  # or a batch would flush other requests' prefixes
            self._pool.demote(sequence.blocks[sequence.num_cached // self.block_size :])
        sequence.blocks = []
        for pool in self._side_pools:
            pool.release(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting[sequence.id] = self._running.pop(sequence.id)
        self._order.set_aside(sequence)
        self._num_preemptions += 1

    def _plan(self, sequence: Sequence, end: int) -> Work:
        start, logits_start = sequence.num_computed, sequence.first_logits_position
        for pool in self._side_pools:
            end = pool.limit(sequence, end)
        end = sequence.images.fit(start, end)
        # Publishing before the step runs lets choices and beams that arrive together share one prefill.
        num_full = self._hash_blocks(sequence, min(end, sequence.num_known))
        for place in range(sequence.num_published, num_full):
            keys = name_prefixes(sequence, place * self.block_size, (place + 1) * self.block_size)
            self._pool.publish(sequence.blocks[place], sequence.block_hashes[place], keys)
        for pool in self._side_pools:
            pool.publish(sequence, range(sequence.num_published, num_full))
        sequence.num_published = num_full
        return Work(sequence, start, end, min(logits_start, end))

    def _add_drafts(self, batch: list[Work], budget: int, barred: list[Work]) -> None:
        """Drafts get only the budget and blocks that nothing else wants."""
        barred_ids = {work.sequence.id for work in barred}

        def extend(work: Work, token_ids: list[int]) -> bool:
            nonlocal budget
            end = work.end + len(work.draft)
            room = 0 if work.sequence.id in barred_ids else min(budget, work.sequence.max_length - end - 1)
            if not work.sequence.is_long:
                room = min(room, self._rotary_limit - end)
            fitting = token_ids[: max(room, 0)]
            if not fitting or not self._grow(work.sequence, end + len(fitting)):
                return False
            work.draft += fitting
            budget -= len(fitting)
            return fitting == token_ids

        for drafter in self.drafters:
            drafter.draft(batch, extend)

    def _hash_blocks(self, sequence: Sequence, num_tokens: int) -> int:
        """Hashes the blocks that the first `num_tokens` fill, and says how many can be shared."""
        if not self._prefix_caching:
            return 0
        hashes, size = sequence.block_hashes, self.block_size
        for start in range(len(hashes) * size, num_tokens - size + 1, size):
            parent = hashes[-1] if hashes else sequence.request.cache_seed + b"long" * sequence.is_long
            parent += sequence.images.name(start, start + size)
            hashes.append(hash_block(parent, sequence.token_ids[start : start + size]))
        return num_tokens // size

    def _count_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
