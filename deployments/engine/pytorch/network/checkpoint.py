"""A checkpoint as the state dict that transformers loads from, with nothing read until it is needed."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.engine.pytorch.runtime.shard import Shard
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.locating import read_json

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.")


@dataclass(frozen=True)
class LazyTensor:
    """Stands where transformers expects a slice of a safetensors file."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.read()[index]
        is_narrow_matrix = tensor.ndim > 1 and tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.as_subclass(_Unconverted) if is_narrow_matrix else tensor


class _Unconverted(Tensor):
    """Ignores the loader's conversion, which would copy the whole matrix before a rank has cut its part."""

    def to(self, *arguments: Any, **options: Any) -> Tensor:
        return self if arguments == ("cpu",) else self.as_subclass(Tensor)  # transformers 4 moves it first


class Checkpoint:
    """One of floats. Loading calls the methods in this order, and a quantized one has more to do in each."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.tensors = tensors
        self.dtype = find_main_dtype(tensors)

    def adapt(self, kernels: Kernels) -> Kernels:
        return kernels

    def estimate_saving(self, num_ranks: int) -> int:
        """About how many fewer bytes a rank will hold than `Kernels.bytes_per_weight` implies."""
        return 0

    def select(self, share_experts: Callable[[int], Shard]) -> dict[str, LazyTensor]:
        """What this rank gives transformers to load."""
        return skip_experts(self.tensors, share_experts)

    def settle(self, model: nn.Module) -> None:
        """After the weights are placed, and before the model first runs."""

    def count_saving(self) -> int:
        """What was estimated, now that the model has run."""
        return 0


def open_tensors(folder: Path) -> dict[str, LazyTensor]:
    """By their names in the checkpoint."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        names = set(read_json(folder / "model.safetensors.index.json")["weight_map"].values())
    return {name: tensor for file in sorted(names) for name, tensor in _list_tensors(folder / file)}


def _list_tensors(path: Path) -> Iterator[tuple[str, LazyTensor]]:
    try:
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in list(checked.keys()):
                view = checked.get_tensor(name)
                start, end = (file.tell() + each for each in header[name]["data_offsets"])
                read = partial(_map_tensor, path, start, end, view.shape, view.dtype)
                yield name, LazyTensor(view.shape, view.dtype, read)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read the weights in {path}: {one_line(error)}") from error


def _map_tensor(path: Path, start: int, end: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """A view that reads nothing until it is used. It maps the file anew, so that its pages leave with it.

    `safe_open` would parse the header each time, and that of a mixture lists tens of thousands of tensors.
    """
    storage = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=end)
    return torch.asarray(storage[start:end], dtype=torch.uint8).view(dtype).reshape(shape)


def find_main_dtype(tensors: Mapping[str, LazyTensor]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.shape.numel() * tensor.dtype.is_floating_point
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def skip_experts(tensors: Mapping[str, LazyTensor], share: Callable[[int], Shard]) -> dict[str, LazyTensor]:
    """Puts zeros in place of other ranks' experts, which transformers would read to stack them with ours."""
    experts = {name: (match[1], int(match[2])) for name in tensors if (match := _EXPERT.match(name))}
    counts = Counter(group for group, _ in set(experts.values()))
    kept = dict(tensors)
    for name, (group, index) in experts.items():
        if index not in share(counts[group]).parts[0]:
            zeros = torch.zeros((), dtype=kept[name].dtype).expand(kept[name].shape)
            kept[name] = replace(kept[name], read=zeros.detach)
    return kept
