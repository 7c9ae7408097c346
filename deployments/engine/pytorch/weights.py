"""Finds a checkpoint's tensors, and cuts a rank's part from them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.locating import read_json


@dataclass(frozen=True)
class Cut:
    """A rank's indices along one dimension of a tensor."""

    parts: tuple[range, ...]
    full_size: int

    @staticmethod
    def whole(size: int) -> "Cut":
        return Cut((range(size),), size)

    @staticmethod
    def share(count: int, width: int, rank: int, num_ranks: int) -> "Cut":
        """Of `count` units. The spare ones go to the last ranks, since rank 0 also schedules and samples."""
        first, last = (count * index // num_ranks for index in (rank, rank + 1))
        return Cut((range(first * width, last * width),), count * width)

    @staticmethod
    def join(segments: Sequence["Cut"]) -> "Cut":
        """Along a dimension that lays the segments end to end."""
        parts: list[range] = []
        offset = 0
        for segment in segments:
            parts += (range(offset + part.start, offset + part.stop) for part in segment.parts)
            offset += segment.full_size
        return Cut(tuple(parts), offset)

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def take(self, tensor: Tensor, dim: int) -> Tensor:
        parts = [tensor.narrow(dim, part.start, len(part)) for part in self.parts]
        return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


class Weights(Protocol):
    """A checkpoint, or what a benchmark puts in its place."""

    def __contains__(self, name: str) -> bool: ...

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str, cuts: Sequence[Cut]) -> Tensor:
        """The tensor, cut along each of its dimensions. It may be a view of a file: copy what you keep."""


class Entry(NamedTuple):
    path: Path
    shape: torch.Size
    dtype: torch.dtype
    span: tuple[int, int]  # its bytes in the file


def find_tensors(folder: Path) -> dict[str, Entry]:
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        names = set(read_json(folder / "model.safetensors.index.json")["weight_map"].values())
    return {tensor: entry for name in sorted(names) for tensor, entry in _list_tensors(folder / name).items()}


def map_tensor(entry: Entry) -> Tensor:
    """A view that reads nothing until it is used. It maps the file anew, so that its pages leave with it.

    `safe_open` would parse the header each time, and that of a mixture lists tens of thousands of tensors.
    """
    start, end = entry.span
    storage = torch.UntypedStorage.from_file(str(entry.path), shared=False, nbytes=end)
    return torch.asarray(storage[start:end], dtype=torch.uint8).view(entry.dtype).reshape(entry.shape)


def _list_tensors(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "pt") as file:
            spans = _read_spans(path)
            views = ((name, file.get_tensor(name)) for name in list(file.keys()))
            return {name: Entry(path, view.shape, view.dtype, spans[name]) for name, view in views}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read the weights in {path}: {one_line(error)}") from error


def _read_spans(path: Path) -> dict[str, tuple[int, int]]:
    """Of a file that safetensors has checked."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    offsets = {name: each["data_offsets"] for name, each in header.items() if name != "__metadata__"}
    return {name: (base + start, base + end) for name, (start, end) in offsets.items()}
