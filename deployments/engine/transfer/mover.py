"""What a backend that runs our scheduler does to move blocks."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from stopline.deployments.engine.scheduling.scheduler import Scheduler, Work
from stopline.deployments.engine.transfer.fills import Fills
from stopline.deployments.engine.transfer.ledger import Ledger
from stopline.deployments.engine.transfer.pace import Pace
from stopline.deployments.engine.transfer.rank import BlockCommand, RankBlocks, UpdateBlocks
from stopline.deployments.messages import Admission, Loan, Output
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
        token_s: float | None = None,
    ) -> None:
        """`blocks` are rank 0's, and `command` has every rank apply one. `token_s` is a fetch's, if known."""
        self._scheduler, self._command = scheduler, command
        self.terms = msgspec.msgpack.encode(blocks.lender) if blocks.lender else None
        token_bytes = blocks.inventory.row_bytes[0] / scheduler.block_size
        self._pace = Pace(token_bytes / _ASSUMED_BYTES_PER_S if token_s is None else token_s)
        self._ledger = Ledger(scheduler.pools)
        # A group whose only sequence waits for a fill makes no steps, and must not seem to have hung.
        self.fills = Fills(scheduler, blocks, command, self._ledger, self._pace, engine.stall_timeout_s / 2)
        self._goals: dict[int, bytes] = {}  # of the sequences that are being read for other groups
        self._told_goals: set[bytes] = set()
        self._offers: list[Output] = []

    @property
    def fetch_token_s(self) -> float | None:
        return self._pace.estimate_token_s(time.monotonic()) if self.terms else None

    def before_step(self, batch: list[Work]) -> None:
        for work in batch:
            sequence = work.sequence
            if sequence.request.is_lending and sequence.id not in self._goals and self.terms:
                hashes = self._scheduler.hash_prefix(sequence)
                self._goals[sequence.id] = hashes[-1] if hashes else b""
                loan = Loan(self.terms, len(hashes) * self._scheduler.block_size)
                admission = Admission(cached_tokens=sequence.num_cached)
                self._offers.append(Output(sequence.id, [], admission=admission, loan=loan))
        self._update(self._ledger.take_evicted(), [])

    def after_step(self, batch: list[Work]) -> list[Output]:
        """The loans of the sequences whose first chunk this was. They come before the step's other outputs."""
        for work in batch if self._goals else ():
            if work.catches_up:
                self._goals.pop(work.sequence.id, None)
        self._update(self._ledger.take_evicted(), self._ledger.take_stored())
        offers, self._offers = self._offers, []
        return offers

    def abort(self, sequence_id: int) -> None:
        """Its borrowers hear of it at the next step."""
        self._goals.pop(sequence_id, None)

    def _update(self, evicted: list[tuple[int, bytes]], stored: list[tuple[int, bytes, int]]) -> None:
        goals = set(self._goals.values())
        if evicted or stored or goals != self._told_goals:
            self._told_goals = goals
            self._command(UpdateBlocks(evicted, stored, list(goals)))
