"""Fills the scheduler's drafts from a draft model, as far as that pays.

The draft model's cache lies under the target's block tables. It is filled only while drafts are made, so a
sequence may first have to catch up. Nothing here can change an answer, since the sampler trusts no draft.
"""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch.nn.functional as F
from msgspec import structs
from torch import Tensor

from stopline.deployments.engine.logits.draw import NO_TOKEN, Draw, is_random
from stopline.deployments.engine.pytorch.drafts.pacing import DraftPlan, Pacer
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.scheduling.work import Extend, Work

_HORIZON_TOKENS = 256  # that a sequence may be hoped to go on for, whatever its `max_tokens`


@dataclass(slots=True)
class _Progress:
    blocks: list[int]  # the sequence's own list. It gets another if it is preempted.
    num_computed: int  # tokens in the draft model's cache


@dataclass(slots=True)
class _Attempt:
    """One sequence's guesses in this step. The last may have been left out of the draft."""

    work: Work
    progress: _Progress
    guesses: list[tuple[int, float]] = field(default_factory=list)  # each with the confidence in it
    chance: float = 1.0  # that all are right


class ModelDrafter:
    def __init__(
        self,
        model: Model,
        *,
        vocab_size: int,
        max_length: int,
        max_tokens: int,
        max_batch_tokens: int,
        guesses_under_rules: bool = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`vocab_size` is the target's, and `max_length` the draft model's context."""
        self.model = model
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._max_tokens = max_tokens
        self._max_batch_tokens = max_batch_tokens
        self._guesses_under_rules = guesses_under_rules
        self._clock = clock
        self._pacer = Pacer(max_tokens)
        self._progress: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()
        self._contents: dict[int, bytes] = {}  # the hash of each block that is full in the draft's cache
        self._attempts: list[_Attempt] = []
        self._drafted_at: float | None = None

    def draft(self, batch: list[Work], extend: Extend) -> None:
        # A step that reads a prompt is bound by arithmetic, so each row would cost its full price.
        if not batch or any(work.end - work.start > 1 or not work.sequence.has_output for work in batch):
            return
        if plan := self._pacer.plan(len(batch)):
            attempts = [
                _Attempt(work, self._find_progress(work.sequence))
                for work in batch
                if not work.draft and (self._guesses_under_rules or work.sequence.rules is None)
            ]
            self._attempts = self._catch_up([each for each in attempts if self._will_pay(each, plan)])
            self._guess(self._attempts, plan, extend, sum(work.num_logits for work in batch))
        self._drafted_at = self._clock()

    def record(self, batch: list[Work]) -> None:
        if self._drafted_at is not None:
            num_rows = sum(work.num_logits for work in batch)
            self._pacer.target_time.observe(num_rows, self._clock() - self._drafted_at)
        for attempt in self._attempts:
            token_ids, progress = attempt.work.sequence.token_ids, attempt.progress
            progress.num_computed = min(progress.num_computed, len(token_ids) - 1)
            outcomes = zip(attempt.guesses, token_ids[attempt.work.end :], strict=False)
            for place, ((guess, confidence), token_id) in enumerate(outcomes):
                self._pacer.observe(confidence, is_first=place == 0, was_right=guess == token_id)
        self._attempts, self._drafted_at = [], None

    def _find_progress(self, sequence: Sequence) -> _Progress:
        progress = self._progress.get(sequence)
        if progress is None or progress.blocks is not sequence.blocks:
            size = self.model.capacity.block_size
            hashes = sequence.block_hashes[: sequence.num_computed // size]
            is_known = [self._contents.get(sequence.blocks[i]) == each for i, each in enumerate(hashes)]
            progress = _Progress(sequence.blocks, [*is_known, False].index(False) * size)
            self._progress[sequence] = progress
            _fix_noise(sequence)
        return progress

    def _will_pay(self, attempt: _Attempt, plan: DraftPlan) -> bool:
        work = attempt.work
        num_left = min(work.sequence.max_length, self._max_length - self._max_tokens) - work.end - 1
        catching_up_s = (work.start - attempt.progress.num_computed) * self._pacer.draft_time.row_s
        return min(num_left, _HORIZON_TOKENS) * plan.saving_s > catching_up_s

    def _catch_up(self, attempts: list[_Attempt]) -> list[_Attempt]:
        """Those that are near enough to guess now. What they leave of a step's tokens goes to another."""
        ready, budget = [], self._max_batch_tokens
        for attempt in sorted(attempts, key=lambda each: each.work.end - each.progress.num_computed):
            progress = attempt.progress
            if (num_missing := attempt.work.end - progress.num_computed) > budget:
                if budget:
                    self._run([self._advance(attempt, progress.num_computed + budget, num_logits=0)])
                break
            ready.append(attempt)
            budget -= num_missing
        return ready

    def _guess(self, attempts: list[_Attempt], plan: DraftPlan, extend: Extend, num_rows: int) -> None:
        pacer = self._pacer
        for length in range(self._max_tokens):
            chances = [each.chance for each in attempts]
            if not attempts or (length and not pacer.is_worth_drafting(plan, chances, num_rows)):
                return
            logits = self._run(
                [self._advance(each, each.work.end + length, num_logits=1) for each in attempts]
            )
            longer = []
            for attempt, (token_id, confidence) in zip(
                attempts, _guess_tokens(attempts, logits, self.model.draw), strict=True
            ):
                attempt.guesses.append((token_id, confidence))
                attempt.chance *= pacer.chance(confidence)
                is_wanted = token_id != NO_TOKEN and pacer.is_worth_checking(plan, attempt.chance, num_rows)
                if is_wanted and extend(attempt.work, [token_id]):
                    num_rows += 1
                    if token_id not in attempt.work.sequence.request.ending_ids:
                        longer.append(attempt)
            attempts = longer

    def _advance(self, attempt: _Attempt, end: int, num_logits: int) -> Chunk:
        """The chunk that brings the draft model's cache up to `end`."""
        work, sequence, size = attempt.work, attempt.work.sequence, self.model.capacity.block_size
        start, attempt.progress.num_computed = attempt.progress.num_computed, end
        # The block before may have been filled with guesses, which have come true since.
        for place in range(max(0, start // size - 1), -(-end // size)):
            is_full = place < min(end // size, len(sequence.block_hashes))
            self._contents[sequence.blocks[place]] = sequence.block_hashes[place] if is_full else b""
        token_ids = sequence.token_ids[start:end] + work.draft[max(0, start - work.end) :]
        # The target may have ids that the draft model lacks, such as those of a picture.
        token_ids = [token_id if token_id < self.model.vocab_size else 0 for token_id in token_ids]
        return Chunk(token_ids, start, sequence.blocks, num_logits)

    def _run(self, chunks: list[Chunk]) -> Tensor:
        """The logits have the target's width, so that the same noise falls on the same tokens."""
        started = self._clock()
        logits = self.model.forward(chunks)
        logits[:1, :1].tolist()  # waits for a GPU
        self._pacer.draft_time.observe(sum(len(each.token_ids) for each in chunks), self._clock() - started)
        num_missing = self._vocab_size - logits.shape[1]
        return F.pad(logits, (0, num_missing), value=-float("inf")) if num_missing else logits


def _fix_noise(sequence: Sequence) -> None:
    """Two models agree far more often if they draw with the same noise, and that takes a seed."""
    sampling = sequence.request.sampling
    if is_random(sampling) and sampling.seed is None:
        seeded = structs.replace(sampling, seed=random.SystemRandom().getrandbits(63))
        sequence.request = structs.replace(sequence.request, sampling=seeded)


def _guess_tokens(attempts: list[_Attempt], logits: Tensor, draw: Draw) -> list[tuple[int, float]]:
    """Each next token, drawn as the sampler will draw it, and the draft model's probability for it."""
    samplings = [each.work.sequence.request.sampling for each in attempts]
    positions = [each.work.sequence.num_generated + len(each.work.draft) for each in attempts]
    token_ids = draw(logits, samplings, positions)
    confidences = logits.softmax(-1)[range(len(token_ids)), token_ids]
    return list(zip(token_ids, confidences.tolist(), strict=True))
