"""Reads parts of a checkpoint's tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from stopline.deployments.engine.pytorch.sharding import Cut
from stopline.deployments.errors import StartupError
from stopline.deployments.model.files import one_line, read_json

# What a checkpoint may put before the names that the bare decoder gives its tensors.
_PREFIXES = (
    "model.",
    "transformer.",
    "",
    "language_model.model.",
    "model.language_model.",
    "language_model.",
)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str, cuts: Sequence[Cut]) -> torch.Tensor:
        """The tensor, cut along each of its dimensions. It may be a view of a file: copy what you keep."""


class Checkpoint:
    """The `Weights` in a folder. Each read maps its file anew, so that the pages leave with the view."""

    def __init__(self, folder: Path) -> None:
        self._paths = {name: path for path in _find_files(folder) for name in _list_tensors(path)}

    def __contains__(self, name: str) -> bool:
        return any(prefix + name in self._paths for prefix in _PREFIXES)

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
            parts = [tensor.narrow(dim, part.start, len(part)) for part in cut.parts]
            tensor = torch.cat(parts, dim) if len(parts) > 1 else parts[0]
        return tensor

    def _map(self, name: str) -> torch.Tensor:
        for stored in (prefix + name for prefix in _PREFIXES):
            if path := self._paths.get(stored):
                with safe_open(path, "pt") as file:
                    return file.get_tensor(stored)
        raise StartupError(
            f"The checkpoint has no tensor {name}: it is incomplete, or not a language model's."
        )


def _find_files(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    return [
        folder / name
        for name in set(read_json(folder / "model.safetensors.index.json")["weight_map"].values())
    ]


def _list_tensors(path: Path) -> list[str]:
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read the weights in {path}: {one_line(error)}") from error
