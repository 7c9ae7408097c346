"""A rank's part in moving blocks. Every rank gets the same commands, in one order with the steps."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from stopline.deployments.engine.transfer.inventory import Inventory, Key
from stopline.deployments.engine.transfer.pull import Pull, Wanted
from stopline.deployments.engine.transfer.rows import BlockMemory
from stopline.deployments.engine.transfer.server import BlockServer
from stopline.deployments.engine.transfer.wire import Lender


class UpdateBlocks(Struct, frozen=True, tag=True):
    evicted: list[Key]
    stored: list[tuple[int, bytes, int]]  # pools, hashes and blocks
    goals: list[bytes]


class StartPull(Struct, frozen=True, tag=True):
    number: int
    evicted: list[Key]  # to make room for it
    wanted: list[Wanted]
    lender: Lender | None
    goal: bytes
    patience_s: float


class PollPulls(Struct, frozen=True, tag=True):
    """Gives the numbers of those that are done on every rank."""


class StopPull(Struct, frozen=True, tag=True):
    """Gives what each rank has `Pulled`."""

    number: int


BlockCommand = UpdateBlocks | StartPull | PollPulls | StopPull


class RankBlocks:
    def __init__(
        self,
        memory: BlockMemory,
        host: str | None,
        host_bytes: int = 0,
        rank: int = 0,
        exchange: Callable[[Any], list[Any]] = lambda value: [value],
    ) -> None:
        """Every rank makes one at once. `exchange` gives each every rank's value. It lends on `host`."""
        self.inventory = Inventory(memory, host_bytes)
        self._rank, self._exchange = rank, exchange
        self._pulls: dict[int, Pull] = {}
        self._server = BlockServer(self.inventory, host) if host else None
        self.lender = None
        if self._server:
            self.lender = Lender(memory.kind, exchange((self._server.address, memory.layout)))

    def apply(self, command: BlockCommand) -> Any:
        if isinstance(command, UpdateBlocks):
            self.inventory.evict(command.evicted)
            self.inventory.store(command.stored)
            self.inventory.aim(command.goals)
        elif isinstance(command, StartPull):
            self._pulls[command.number] = pull = Pull(
                self.inventory, self._rank, command.wanted, command.lender, command.goal, command.patience_s
            )
            self.inventory.evict(command.evicted)
            pull.start()
        elif isinstance(command, PollPulls):
            done = {number for number, pull in self._pulls.items() if pull.is_done}
            return done.intersection(*self._exchange(done))
        else:
            return self._exchange(self._pulls.pop(command.number).stop())
        return None

    def close(self) -> None:
        if self._server:
            self._server.close()
        self.inventory.aim(())
        for pull in self._pulls.values():
            pull.stop()
