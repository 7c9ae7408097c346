"""Holds a rank's models: the one that it serves, and one kept in main memory during an update or sleep.

New weights become a new `Model` by the one start-up sequence, so they are split, packed, fused and checked
as at a start. The processes, their links and their compiled kernels stay.
"""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from stopline.deployments.engine.backend import Backend
from stopline.deployments.engine.logits.rules import RuleFactory
from stopline.deployments.engine.pytorch.backend import open_backend
from stopline.deployments.engine.pytorch.config import PyTorchSpec
from stopline.deployments.engine.pytorch.drafts.drafter import ModelDrafter
from stopline.deployments.engine.pytorch.loading.pretrained import blaming
from stopline.deployments.engine.pytorch.lora.store import AdapterStore
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.pytorch.runner import Runner, load_in
from stopline.deployments.engine.pytorch.runtime.context import init_rank
from stopline.deployments.engine.pytorch.runtime.memory import free_bytes
from stopline.deployments.engine.pytorch.runtime.offload import Offloaded
from stopline.deployments.engine.scheduling.batch import Capacity
from stopline.deployments.messages.control import Arrange, Arranged
from stopline.deployments.messages.errors import StartupError

_ORDER = msgspec.msgpack.Decoder(Arrange | None)  # None ends the group
_HEADROOM = 1.25


class _Parked:
    """A model without its KV cache, and with nothing large on a GPU."""

    def __init__(self, model: GeneralModel) -> None:
        self._model, device = model, model.context.device
        draft = model.drafter.model if isinstance(model.drafter, ModelDrafter) else None
        self._parts = [(each, each.capacity) for each in (model, draft) if isinstance(each, GeneralModel)]
        model.adapters = None
        self._shrink()
        self._offloaded = Offloaded(model, device) if device.type == "cuda" else None

    def restore(self) -> GeneralModel:
        """Every rank calls this. Raises `StartupError`."""
        try:
            with self._model.ranks.failing_together(), blaming("There is no room to serve the weights again"):
                if self._offloaded:
                    self._offloaded.restore()
                for part, capacity in self._parts:
                    part.allocate(capacity)
        except StartupError:
            self._shrink()
            raise
        if self._model.context.spec.engine.cuda_graphs:
            for part, _ in self._parts:
                part.capture()
        return self._model

    def _shrink(self) -> None:
        for part, capacity in self._parts:
            part.allocate(Capacity(num_blocks=4, num_states=min(2, capacity.num_states)))


class ModelHost:
    """Every rank of the MPI communicator makes one. Rank 0's is a `Reloader`, and the others `follow`."""

    def __init__(self, spec: PyTorchSpec, comm: Any = None) -> None:
        self._context = init_rank(spec, comm)
        self._model: GeneralModel | None = load_in(self._context)
        self._folder: str | None = spec.model.model
        self._parked: dict[str, _Parked] = {}
        self._rule_factory: RuleFactory | None = None

    def open(self) -> Backend:
        assert self._model is not None
        spec = self._context.spec
        self._rule_factory = self._rule_factory or RuleFactory(spec.model, self._model.vocab_size)
        return open_backend(self._model, spec, self._rule_factory)

    def arrange(self, order: Arrange) -> Arranged:
        self._context.ranks.announce(msgspec.msgpack.encode(order))
        return self._apply(order)

    def close(self) -> None:
        self._context.ranks.announce(msgspec.msgpack.encode(None))
        self._drop_model()

    def follow(self) -> None:
        while True:
            if self._model:
                Runner(self._model).follow()
            if (order := _ORDER.decode(self._context.ranks.listen())) is None:
                self._drop_model()
                return
            self._apply(order)

    @torch.no_grad()
    def _apply(self, order: Arrange) -> Arranged:
        self._parked = {
            name: each for name, each in self._parked.items() if name in (order.serve, order.keep)
        }
        if self._model and self._folder != order.serve:
            if order.keep is not None and self._folder == order.keep:
                if not all(self._context.ranks.exchange(self._has_room(self._model, order))):
                    self._drop_model()
                    return Arranged(lacks_room=True)
                self._parked[order.keep] = _Parked(self._model)
            self._drop_model()
        try:
            if order.serve is not None:
                self._serve(order.serve)
        except StartupError as error:
            result = Arranged(error=str(error))
        else:
            result = Arranged()
        self._measure_free_bytes()
        return result

    def _serve(self, folder: str) -> None:
        if self._model is None and folder not in self._parked:
            context = replace(self._context, folder=Path(folder), free_bytes=self._measure_free_bytes())
            self._model, self._folder = load_in(context), folder
            return
        model = self._model = self._model or self._parked[folder].restore()
        self._folder = folder
        self._parked.pop(folder, None)
        if model.context.spec.engine.has_adapters:  # the next backend takes it for empty
            model.adapters = AdapterStore(model.context, model.make_adaptable())

    def _has_room(self, model: GeneralModel, order: Arrange) -> bool:
        """In main memory, for a second copy of the weights."""
        is_copied = model.context.device.type == "cuda" or order.serve not in (None, *self._parked)
        free = free_bytes(torch.device("cpu"), model.ranks.local_size)
        return not is_copied or free > _HEADROOM * model.weight_bytes

    def _drop_model(self) -> None:
        if self._model:
            self._model.close()
        self._model = self._folder = None

    def _measure_free_bytes(self) -> int:
        """Which first gives back all that dropped models took."""
        gc.collect()
        return free_bytes(self._context.device, self._context.ranks.local_size)
