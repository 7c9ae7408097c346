"""One rank's share of a fill: a thread that writes blocks from main memory, and then from a lender."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stopline.deployments.channel import Address
from stopline.deployments.channel.tls import make_client_context
from stopline.deployments.engine.transfer import wire
from stopline.deployments.engine.transfer.inventory import Inventory
from stopline.deployments.engine.transfer.rows import ByteRange, Rows, plan_ranges

logger = logging.getLogger(__name__)

_CONNECT_S = 2.0


class Wanted(NamedTuple):
    pool: int
    hash: bytes
    block: int  # to be written


class Pulled(NamedTuple):
    recalled: list[tuple[int, int]]  # pools and blocks that were written from main memory
    fetched: list[tuple[int, int]]
    fetch_s: float  # but for the time that the lender took to compute them


class Pull:
    """Make it on the rank's main thread, and `start` it once its blocks may be written."""

    def __init__(
        self,
        inventory: Inventory,
        rank: int,
        wanted: list[Wanted],
        lender: wire.Lender | None,
        goal: bytes,
        patience_s: float,
    ) -> None:
        self._inventory, self._rank, self._lender, self._goal = inventory, rank, lender, goal
        self._deadline = time.monotonic() + patience_s
        # Evictions for its own sake could push these out of main memory.
        self._rows = {each: inventory.recall((each.pool, each.hash)) for each in wanted}
        self._connections: dict[int, socket.socket] = {}
        self._recalled: list[tuple[int, int]] = []
        self._fetched: list[tuple[int, int]] = []
        self._fetch_s = 0.0
        self._writing = threading.Lock()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="kv-pull", daemon=True)
        self.start = self._thread.start

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def stop(self) -> Pulled:
        """Nothing is written once this returns."""
        with self._writing:
            self._is_stopped = True
        for connection in list(self._connections.values()):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)  # wakes the thread, and leaves TLS to it
        return Pulled(self._recalled, self._fetched, self._fetch_s)

    def _run(self) -> None:
        pools = sorted({each.pool for each in self._rows})
        try:
            for pool in pools:
                self._recall(pool)
            for pool in pools:
                if self._lender:
                    self._fetch(pool, self._lender)
        except Exception as error:
            if not self._is_stopped:
                logger.warning("Blocks could not be fetched, and will be computed: %r", error)
        finally:
            for connection in self._connections.values():
                connection.close()

    def _recall(self, pool: int) -> None:
        held = [(each, row) for each, row in self._rows.items() if each.pool == pool and row is not None]
        for piece in self._inventory.split(pool, held):
            self._write([each for each, _ in piece], np.stack([row for _, row in piece]), self._recalled)

    def _fetch(self, pool: int, lender: wire.Lender) -> None:
        missing = [each for each, row in self._rows.items() if each.pool == pool and row is None]
        theirs = [layout[pool] for _, layout in lender.ranks]
        # A pool with no layers has no bytes, but which of its blocks the lender has still counts.
        ranges = plan_ranges(self._inventory.memory.layout[pool], theirs, self._rank) or {0: []}
        for piece in self._inventory.split(pool, missing):
            for holder, own in ranges.items():
                wait_s = max(self._deadline - time.monotonic(), 0.001)
                connection = self._connect(holder, lender.ranks[holder][0])
                connection.settimeout(wait_s)
                wire.send(connection, wire.Ask(pool, [each.hash for each in piece], own, self._goal, wait_s))
            if not self._receive(piece, ranges) and pool == 0:
                return  # the blocks after a gap are of no use

    def _receive(self, piece: Sequence[Wanted], ranges: dict[int, list[ByteRange]]) -> bool:
        """Whether all of them came."""
        answers = {holder: wire.receive(self._connections[holder], list[int]) for holder in ranges}
        began_at, places = time.monotonic(), sorted(set.intersection(*map(set, answers.values())))
        rows = np.empty((len(places), self._inventory.row_bytes[piece[0].pool]), np.uint8)
        for holder, found in answers.items():
            if len(ranges) == 1 and found == places:
                wire.receive_into(self._connections[holder], wire.as_bytes(rows))
                continue
            part = np.empty((len(found), sum(each.size for each in ranges[holder])), np.uint8)
            wire.receive_into(self._connections[holder], wire.as_bytes(part))
            part, offset = part[[found.index(place) for place in places]], 0
            for _, target, size in ranges[holder]:
                rows[:, target : target + size] = part[:, offset : offset + size]
                offset += size
        if places:
            self._write([piece[place] for place in places], rows, self._fetched)
        self._fetch_s += time.monotonic() - began_at
        return len(places) == len(piece)

    def _write(self, piece: Sequence[Wanted], rows: Rows, written: list[tuple[int, int]]) -> None:
        with self._writing:
            if self._is_stopped:
                raise InterruptedError
            self._inventory.memory.write(piece[0].pool, [each.block for each in piece], rows)
            written += ((each.pool, each.block) for each in piece)

    def _connect(self, holder: int, address: Address) -> socket.socket:
        if holder not in self._connections:
            with socket.create_connection((address.host, address.port), _CONNECT_S) as plain:
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._connections[holder] = make_client_context(address).wrap_socket(plain)
            self._connections[holder].sendall(address.secret)
        return self._connections[holder]
