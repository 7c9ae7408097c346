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
from stopline.deployments.engine.pytorch.runtime.context import init_rank
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.messages import Adapter

_MESSAGE = msgspec.msgpack.Decoder(list[Chunk] | AdapterCommand | None)  # None ends the group
_POLL_S = 0.02


class Runner:
    """Rank 0's passes its steps and its changes of adapters to the others', which `follow`."""

    def __init__(self, model: Model) -> None:
        self._model = model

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

    def close(self) -> None:
        self._announce(None)
        self._model.close()

    def follow(self) -> None:
        """Runs rank 0's steps until it closes."""
        while (message := _MESSAGE.decode(self._model.ranks.listen())) is not None:
            if isinstance(message, list):
                self._run(message)
            else:
                with contextlib.suppress(AdapterError):  # rank 0 has the same error, and reports it
                    self._apply(message)
        self._model.close()

    # Not inference mode: the caller could not edit the logits outside it.
    @torch.no_grad()
    def _run(self, chunks: list[Chunk]) -> Tensor:
        if self._model.adapters and any(chunk.adapter for chunk in chunks):
            return self._model.adapters.forward(chunks)
        return self._model.forward(chunks)

    def _apply(self, command: AdapterCommand) -> bool:
        assert self._model.adapters is not None
        return self._model.adapters.apply(command)

    def _announce(self, message: list[Chunk] | AdapterCommand | None) -> None:
        if self._model.ranks.size > 1:
            self._model.ranks.announce(msgspec.msgpack.encode(message))


@torch.no_grad()
def load_model(spec: PyTorchSpec, comm: Any = None) -> GeneralModel:
    """Every rank of the MPI communicator calls this. A `StartupError` on one is raised on all."""
    context = init_rank(spec, comm)
    if spec.engine.draft_model:
        return load_with_draft(context)
    startup = Startup(context)
    return startup.finish(startup.plan_cache())
