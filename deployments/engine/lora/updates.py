"""An adapter's tensors, held to the modules that a model has. For ranks of either backend."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from stopline.deployments.engine.lora.files import AdapterError, Files
from stopline.deployments.engine.lora.layout import TensorEntry, read_layout, strip_prefixes
from stopline.deployments.model.files.locating import list_weight_files

_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class Target(NamedTuple):
    """A module that can take an update, at its full size."""

    num_outputs: int
    num_inputs: int
    is_embedding: bool = False


class Update(NamedTuple):
    """Adds `scale * up @ down` to a module's whole weight."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


def read_updates(files: Files, targets: Mapping[str, Target], base: Path) -> dict[str, Update]:
    """Paths are the bare decoder's. The tensors are views of `files`. `base` is the model's folder."""
    layout, updates = read_layout(files), {}
    for path, (stored_down, stored_up, scale, is_embedding) in layout.pairs.items():
        down, up = _view(files, stored_down), _view(files, stored_up)
        if (target := targets.get(strip_prefixes(path))) is None:
            if up.any() and down.any():  # training on text leaves a vision tower's updates at zero
                raise AdapterError(f"it changes {path}, which this engine cannot adapt in this model")
            continue
        if target != (len(up), down.shape[1], is_embedding):
            raise AdapterError(
                f"it is for another model: its {path} is {len(up)} by {down.shape[1]}, "
                f"and this model's is {target.num_outputs} by {target.num_inputs}"
            )
        if not (down.float().isfinite().all() and (up.float() * scale).isfinite().all()):
            raise AdapterError(f"its values for {path} are not finite")
        updates[strip_prefixes(path)] = Update(down, up, scale)
    if not updates:
        raise AdapterError(f"it is for another model: this one has no {next(iter(layout.pairs))}")
    for name, stored in layout.copies.items():
        if not _is_in_checkpoint(name, _view(files, stored), base):
            raise AdapterError(f"it replaces the model's {name}, and only low-rank updates are supported")
    return updates


def _view(files: Files, stored: TensorEntry) -> Tensor:
    part = files.weights[slice(*stored.data_offsets)]
    return torch.frombuffer(part, dtype=_DTYPES[stored.dtype]).view(stored.shape)


def _is_in_checkpoint(name: str, tensor: Tensor, base: Path) -> bool:
    """A tied head is stored under the embedding's name."""
    alike: dict[str, Tensor] = {}
    for path in (base / each for each in list_weight_files(base)):
        if path.suffix == ".safetensors" and path.is_file():
            with safe_open(path, "pt") as file:
                shapes = {each: tuple(file.get_slice(each).get_shape()) for each in list(file.keys())}
                alike |= {each: file.get_tensor(each) for each in shapes if shapes[each] == tensor.shape}
    named = [each for each in alike if strip_prefixes(each) == strip_prefixes(name)]
    return any(alike[each].to(tensor.dtype).equal(tensor) for each in named or alike)
