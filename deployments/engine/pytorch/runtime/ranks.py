"""What the ranks of a group do together."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stopline.deployments.messages.errors import StartupError

T = TypeVar("T")

# MPI spins while it waits. A rank does so only for about the gap between two steps, and then naps.
_SPIN_S = 0.003
_SHORTEST_NAP_S = 0.0001
_LONGEST_NAP_S = 0.003
_FAILURE_WAIT_S = 20
_TRIAL_SIZES = (1, 2**14, 2**24)  # NCCL takes other routes for small and for large messages


class RankFailure(Exception):
    """Only this rank knows of it. The others may be waiting for its part of a sum, so the job must end."""


class Ranks:
    """A group of one, which needs no MPI. Every rank must make the same calls in the same order."""

    rank = 0
    size = 1
    local_rank = 0  # among the ranks on this node
    local_size = 1

    def exchange(self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def announce(self, message: bytes) -> None:
        """Rank 0 only. Each of the others gets the message from `listen`."""

    def listen(self) -> bytes:
        raise RuntimeError("A lone rank has no leader.")

    def sum(self, tensor: torch.Tensor) -> None:
        """Replaces a contiguous tensor by its sum over the ranks."""

    def share_columns(self, tensor: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
        """On every rank, the ranks' tensors joined along their last dimension."""
        return tensor

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises any rank's `StartupError` on all, so that none is left waiting and rank 0 can report it.

        If the others do not come to hear of it, this rank raises `RankFailure`.
        """
        reason = None
        try:
            yield
        except StartupError as error:
            reason = str(error)
        if first_reason := next(filter(None, self._exchange_failures(reason)), None):
            raise StartupError(first_reason)

    def _exchange_failures(self, reason: str | None) -> list[str | None]:
        return self.exchange(reason)


class MpiRanks(Ranks):
    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI  # importing it starts MPI, which a lone rank can do without

        self._mpi = MPI
        self._comm = comm
        node = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size = comm.rank, comm.size
        self.local_rank, self.local_size = node.rank, node.size
        node.Free()

    def exchange(self, value: T) -> list[T]:
        _wait_until(self._comm.Ibarrier().Test)
        return self._comm.allgather(value)

    def announce(self, message: bytes) -> None:
        self._mpi.Request.Waitall([self._comm.Isend(message, rank) for rank in range(1, self.size)])

    def listen(self) -> bytes:
        status = self._mpi.Status()
        # A probe looks for the message first and makes progress second, so it takes two to see a new one.
        _wait_until(lambda: self._comm.Iprobe(0, status=status) or self._comm.Iprobe(0, status=status))
        message = bytearray(status.Get_count())
        self._comm.Recv(message, 0)
        return bytes(message)

    def sum(self, tensor: torch.Tensor) -> None:
        self._comm.Allreduce(self._mpi.IN_PLACE, tensor.numpy())

    def share_columns(self, tensor: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
        padded = torch.nn.functional.pad(tensor, (0, max(widths) - tensor.shape[-1])).contiguous()
        parts = padded.new_empty(self.size, *padded.shape)
        self._gather(padded, parts)
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], dim=-1)

    def _exchange_failures(self, reason: str | None) -> list[str | None]:
        if not _wait_until(self._comm.Ibarrier().Test, _FAILURE_WAIT_S if reason else math.inf):
            raise RankFailure(reason)
        return self._comm.allgather(reason)

    def _gather(self, tensor: torch.Tensor, parts: torch.Tensor) -> None:
        self._comm.Allgather(tensor.numpy(), parts.numpy())


class TorchRanks(MpiRanks):
    """Messages go through MPI, and tensors through a backend of torch.distributed such as NCCL."""

    def __init__(self, comm: Any, backend: str) -> None:
        super().__init__(comm)
        if self.rank == 0:
            is_one_node = self.local_size == self.size
            host = "127.0.0.1" if is_one_node else os.environ.get("MASTER_ADDR", socket.gethostname())
            listener = socket.create_server((host, 0))
            port = listener.getsockname()[1]
            comm.bcast((host, port))
            store = dist.TCPStore(host, port, self.size, is_master=True, master_listen_fd=listener.detach())
        else:
            host, port = comm.bcast(None)
            store = dist.TCPStore(host, port, self.size)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)

    def connect(self, device: torch.device) -> None:
        """NCCL allocates at a route's first use, and cannot take memory back from torch's cache."""
        for size in _TRIAL_SIZES:
            tensor = torch.zeros(size, dtype=torch.float16, device=device)
            self.sum(tensor)
            self.share_columns(tensor, [size] * self.size)

    def sum(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor)

    def _gather(self, tensor: torch.Tensor, parts: torch.Tensor) -> None:
        dist.all_gather(list(parts), tensor)


def _wait_until(is_ready: Callable[[], bool], timeout_s: float = math.inf) -> bool:
    since = time.monotonic()
    while not is_ready():
        waited_s = time.monotonic() - since
        if waited_s > timeout_s:
            return False
        if waited_s > _SPIN_S:
            time.sleep(min(_SHORTEST_NAP_S + waited_s / 50, _LONGEST_NAP_S))
    return True


def join_ranks(comm: Any) -> Ranks:
    return Ranks() if comm is None or comm.size == 1 else MpiRanks(comm)
