"""A checkpoint as the state dict that transformers loads from, with nothing read until it is needed."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.general.kernels import Kernels
from stopline.deployments.engine.pytorch.weights import Cut, Weights, find_tensors, map_tensor

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.")


@dataclass(frozen=True)
class Stored:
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

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self.tensors = tensors
        self.dtype = find_main_dtype(tensors)

    def adapt(self, kernels: Kernels) -> Kernels:
        return kernels

    def estimate_saving(self, num_ranks: int) -> int:
        """About how many fewer bytes a rank will hold than `Kernels.bytes_per_weight` implies."""
        return 0

    def select(self, share_experts: Callable[[int], Cut]) -> dict[str, Stored]:
        """What this rank gives transformers to load."""
        return skip_experts(self.tensors, share_experts)

    def settle(self, model: nn.Module) -> None:
        """After the weights are placed, and before the model first runs."""

    def count_saving(self) -> int:
        """What was estimated, now that the model has run."""
        return 0


def open_tensors(folder: Path) -> dict[str, Stored]:
    """By their names in the checkpoint."""
    return {
        name: Stored(entry.shape, entry.dtype, partial(map_tensor, entry))
        for name, entry in find_tensors(folder).items()
    }


def stand_in(weights: Weights, skeleton: nn.Module) -> dict[str, Stored]:
    return {
        name: Stored(
            tensor.shape, weights.dtype(name), partial(weights.read, name, list(map(Cut.whole, tensor.shape)))
        )
        for name, tensor in skeleton.named_parameters()
    }


def find_main_dtype(tensors: Mapping[str, Stored]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.shape.numel() * tensor.dtype.is_floating_point
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def skip_experts(tensors: Mapping[str, Stored], share: Callable[[int], Cut]) -> dict[str, Stored]:
    """Puts zeros in place of other ranks' experts, which transformers would read to stack them with ours."""
    experts = {name: (match[1], int(match[2])) for name in tensors if (match := _EXPERT.match(name))}
    counts = Counter(group for group, _ in set(experts.values()))
    kept = dict(tensors)
    for name, (group, index) in experts.items():
        if index not in share(counts[group]).parts[0]:
            zeros = torch.zeros((), dtype=kept[name].dtype).expand(kept[name].shape)
            kept[name] = replace(kept[name], read=zeros.detach)
    return kept
