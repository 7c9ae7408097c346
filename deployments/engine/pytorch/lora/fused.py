"""Adapters on the fused CPU model, whose kernels apply them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.batch import Chunk
from stopline.deployments.engine.pytorch.native.adapters import PackedAdapter, StepUpdates, list_targets
from stopline.deployments.engine.pytorch.native.model import FusedModel
from stopline.deployments.engine.updates import Update


class FusedAdapters:
    """An `Adaptable`."""

    def __init__(self, model: FusedModel) -> None:
        self.targets = list_targets(model.parameters)
        self._model = model

    def pack(self, updates: Mapping[str, Update]) -> PackedAdapter:
        return PackedAdapter(self._model.parameters, updates)

    def forward(self, chunks: list[Chunk], adapters: Sequence[PackedAdapter | None]) -> Tensor:
        """Each adapter's chunks go side by side, so that its weights are read once for them all."""
        order = sorted(range(len(chunks)), key=lambda index: chunks[index].adapter)
        grouped = [chunks[index] for index in order]
        logits = self._model.forward(grouped, StepUpdates(grouped, [adapters[index] for index in order]))
        if order == sorted(order):
            return logits
        parts = dict(zip(order, logits.split([chunk.num_logits for chunk in grouped]), strict=True))
        return torch.cat([parts[index] for index in range(len(chunks))])
