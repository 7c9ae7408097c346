"""Reads parts of a checkpoint's tensors."""

from collections.abc import Sequence
from pathlib import Path

import torch

from stopline.deployments.engine.pytorch.weights import Cut, find_tensors, map_tensor
from stopline.deployments.errors import StartupError

# What a checkpoint may put before the names that the bare decoder gives its tensors.
_PREFIXES = (
    "model.",
    "",
    "language_model.model.",
    "model.language_model.",
    "language_model.",
)


class Checkpoint:
    """The `Weights` in a folder."""

    def __init__(self, folder: Path) -> None:
        self._entries = find_tensors(folder)

    def __contains__(self, name: str) -> bool:
        return any(prefix + name in self._entries for prefix in _PREFIXES)

    def dtype(self, name: str) -> torch.dtype:
        return self._map(name).dtype

    def read(self, name: str, cuts: Sequence[Cut]) -> torch.Tensor:
        tensor = self._map(name)
        expected = [cut.full_size for cut in cuts]
        if list(tensor.shape) != expected:
            raise StartupError(
                f"The tensor {name} has shape {list(tensor.shape)}, but config.json implies {expected}."
            )
        for dim, cut in enumerate(cuts):
            tensor = cut.take(tensor, dim)
        return tensor

    def _map(self, name: str) -> torch.Tensor:
        for stored in (prefix + name for prefix in _PREFIXES):
            if entry := self._entries.get(stored):
                return map_tensor(entry)
        raise StartupError(
            f"The checkpoint has no tensor {name}: it is incomplete, or not a language model's."
        )
