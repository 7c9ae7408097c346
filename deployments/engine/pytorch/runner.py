"""Loads the model on every rank, and runs each step on all of them."""

import asyncio
import contextlib
from typing import Any

import msgspec
import torch
from torch import Tensor

from stopline.deployments.engine.lora.files import AdapterError
from stopline.deployments.engine.pytorch.config import PyTorchSpec
from stopline.deployments.engine.pytorch.loading.draft import load_with_draft
from stopline.deployments.engine.pytorch.loading.startup import Startup
from stopline.deployments.engine.pytorch.lora.store import AdapterCommand, DropAdapter, LoadAdapter
from stopline.deployments.engine.pytorch.models.base import Model
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.pytorch.runtime.context import RankContext, init_rank
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.engine.transfer.rank import BlockCommand, RankBlocks
from stopline.deployments.engine.transfer.rows import ImmovableError
from stopline.deployments.messages import Adapter


class OpenBlocks(msgspec.Struct, frozen=True, tag=True):
    hosts: list[str]  # of each rank, if the group lends its blocks
    host_bytes: int


Message = list[Chunk] | AdapterCommand | OpenBlocks | BlockCommand | None  # None ends the group

_MESSAGE = msgspec.msgpack.Decoder(Message)
_POLL_S = 0.02


class Runner:
    """Rank 0's passes its steps, and its commands for adapters and blocks, to the others', which `follow`."""

    def __init__(self, model: Model) -> None:
        self.draw = model.draw
        self._model = model
        self._blocks: RankBlocks | None = None

    def forward(self, chunks: list[Chunk]) -> Tensor:
        self._announce(chunks)
        return self._run(chunks)

    async def load(self, adapter: Adapter) -> None:
        """With `drop`, this makes it an `AdapterGate`'s `Loader`."""
        command = LoadAdapter(adapter)
        while True:
            self._announce(command)
            if self._apply(command):
                return
            await asyncio.sleep(_POLL_S)

    def drop(self, digest: str) -> None:
        self._announce(command := DropAdapter(digest))
        self._apply(command)

    def open_blocks(self, hosts: list[str], host_bytes: int) -> RankBlocks:
        """Every rank starts with none. Raises `ImmovableError`."""
        self._announce(command := OpenBlocks(hosts, host_bytes))
        return self._open_blocks(command)

    def move_blocks(self, command: BlockCommand) -> Any:
        assert self._blocks is not None
        self._announce(command)
        return self._blocks.apply(command)

    def close(self) -> None:
        self._announce(None)
        self._close_blocks()

    def follow(self) -> None:
        """Runs rank 0's steps until it closes."""
        while (message := _MESSAGE.decode(self._model.ranks.listen())) is not None:
            if isinstance(message, list):
                self._run(message)
            elif isinstance(message, OpenBlocks):
                with contextlib.suppress(ImmovableError):  # rank 0 has the same error
                    self._open_blocks(message)
            elif isinstance(message, BlockCommand):
                assert self._blocks is not None
                self._blocks.apply(message)
            else:
                with contextlib.suppress(AdapterError):  # rank 0 has the same error, and reports it
                    self._apply(message)
        self._close_blocks()

    # Not inference mode: the caller could not edit the logits outside it.
    @torch.no_grad()
    def _run(self, chunks: list[Chunk]) -> Tensor:
        if self._model.adapters and any(chunk.adapter for chunk in chunks):
            return self._model.adapters.forward(chunks)
        return self._model.forward(chunks)

    def _apply(self, command: AdapterCommand) -> bool:
        assert self._model.adapters is not None
        return self._model.adapters.apply(command)

    def _open_blocks(self, command: OpenBlocks) -> RankBlocks:
        self._close_blocks()
        memory, ranks = self._model.view_cache(), self._model.ranks
        host = command.hosts[ranks.rank] if command.hosts else None
        self._blocks = RankBlocks(memory, host, command.host_bytes, ranks.rank, ranks.exchange)
        return self._blocks

    def _close_blocks(self) -> None:
        if self._blocks:
            self._blocks.close()
            self._blocks = None

    def _announce(self, message: Message) -> None:
        if self._model.ranks.size > 1:
            self._model.ranks.announce(msgspec.msgpack.encode(message))


def load_model(spec: PyTorchSpec, comm: Any = None) -> GeneralModel:
    """Every rank of the MPI communicator calls this. A `StartupError` on one is raised on all."""
    return load_in(init_rank(spec, comm))


@torch.no_grad()
def load_in(context: RankContext) -> GeneralModel:
    if context.spec.engine.draft_model:
        return load_with_draft(context)
    startup = Startup(context)
    return startup.finish(startup.plan_cache())
