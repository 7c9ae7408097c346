"""What a backend that runs our scheduler does to move blocks."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from stopline.deployments.engine.scheduling.scheduler import Scheduler
from stopline.deployments.engine.scheduling.work import Work
from stopline.deployments.engine.transfer.fills import Fills
from stopline.deployments.engine.transfer.ledger import BlockLedger
from stopline.deployments.engine.transfer.pace import Pace
from stopline.deployments.engine.transfer.rank import BlockCommand, RankBlocks, UpdateBlocks
from stopline.deployments.messages import Lending, Loan, Output
from stopline.deployments.messages.config import EngineConfig

_ASSUMED_BYTES_PER_S = 4e8  # of a rank, until a fetch has been timed


class Mover:
    """Await `fills.fill` before a sequence is queued, and call the rest around each step's forward pass."""

    def __init__(
        self,
        scheduler: Scheduler,
        blocks: RankBlocks,
        command: Callable[[BlockCommand], Any],
        engine: EngineConfig,
        wake: Callable[[], None],
        token_s: float | None = None,
    ) -> None:
        """`blocks` are rank 0's, and `command` has every rank apply one. `token_s` is a fetch's, if known."""
        self._scheduler, self._command = scheduler, command
        self._terms = msgspec.msgpack.encode(blocks.lender) if blocks.lender else None
        token_bytes = blocks.inventory.row_bytes[0] / scheduler.block_size
        self._pace = Pace(token_bytes / _ASSUMED_BYTES_PER_S if token_s is None else token_s)
        self._ledger = BlockLedger(scheduler.pools)
        # A group whose only sequence waits for a fill makes no steps, and must not seem to have hung.
        self.fills = Fills(
            scheduler, blocks, command, self._ledger, self._pace, engine.stall_timeout_s / 2, wake
        )
        self._goals: dict[int, bytes] = {}  # of the sequences that are being read for other groups
        self._told_goals: set[bytes] = set()
        self._told_token_s: float | None = None
        self._last_chunks: list[int] = []
        self._offers: list[Output] = []

    def take_lending(self) -> Lending | None:
        """For `Step.lending`. Make a step at the start, to tell of it."""
        token_s = self._pace.estimate_token_s(time.monotonic())
        if self._terms is None or token_s == self._told_token_s:
            return None
        self._told_token_s = token_s
        return Lending(self._terms, token_s)

    def before_step(self, batch: list[Work]) -> None:
        for work in batch:
            sequence = work.sequence
            if sequence.request.is_lending and sequence.id not in self._goals and self._terms:
                hashes = self._scheduler.hash_prefix(sequence)
                self._goals[sequence.id] = hashes[-1] if hashes else b""
                loan = Loan(self._terms, len(hashes) * self._scheduler.block_size)
                self._offers.append(Output(sequence.id, [], admission=sequence.admission, loan=loan))
        self._last_chunks = [work.sequence.id for work in batch if work.catches_up] if self._goals else []
        self._update(self._ledger.take_evicted(), [])

    def after_step(self) -> list[Output]:
        """The loans of the sequences whose first chunk this was, to go before the step's other outputs."""
        for sequence_id in self._last_chunks:
            self._goals.pop(sequence_id, None)
        self._update(self._ledger.take_evicted(), self._ledger.take_stored())
        offers, self._offers = self._offers, []
        return offers

    def abort(self, sequence_id: int) -> None:
        """Its borrowers hear of it at the next step."""
        self._goals.pop(sequence_id, None)
        self._offers = [each for each in self._offers if each.sequence != sequence_id]

    def _update(self, evicted: list[tuple[int, bytes]], stored: list[tuple[int, bytes, int]]) -> None:
        goals = set(self._goals.values())
        if evicted or stored or goals != self._told_goals:
            self._told_goals = goals
            self._command(UpdateBlocks(evicted, stored, list(goals)))
