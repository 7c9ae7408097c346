"""Low-rank updates to the fused stack's projections, which each chunk of a step may have its own of."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.batch import Chunk
from stopline.deployments.engine.pytorch.native.bindings import NUM_MATRICES, LowRank, Run, Updates
from stopline.deployments.engine.pytorch.native.linear import Arena, Buffer, PackedLinear
from stopline.deployments.engine.pytorch.native.parameters import Parameters

_RUN_ROWS = 24  # at most, so that threads can share a prompt
_MATRICES_AT_ONCE = 3  # queries, keys and values


class Update(NamedTuple):
    """Adds `scale * up @ down` to a projection's whole weight."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Adapter:
    """This rank's part of some updates. Its memory goes when it does."""

    def __init__(self, parameters: Parameters, updates: Mapping[str, Update]) -> None:
        """The keys are such as `layers.0.self_attn.q_proj`. Raises `ValueError` for one that does not fit."""
        places, num_layers = parameters.places, parameters.blueprint.num_layers
        paths = {f"layers.{index}.{name}": (index, name) for index in range(num_layers) for name in places}
        self.table = (LowRank * (num_layers * NUM_MATRICES + 1))()
        self.max_rank = max((len(update.down) for update in updates.values()), default=0)
        self._halves: list[PackedLinear] = []
        arena = Arena()
        for path, (down, up, scale) in updates.items():
            if path not in paths:
                raise ValueError(f"{path} is not one of the layers' projections.")
            index, name = paths[path]
            outputs, inputs = parameters.cuts[name]
            shapes = (len(down), inputs.full_size), (outputs.full_size, len(down))
            if (down.shape, up.shape) != shapes or not len(down):
                raise ValueError(f"The update of {path} has shapes {list(down.shape)} and {list(up.shape)}.")
            halves = [
                PackedLinear(half, None, _find_narrowest(half), parameters.library, arena)
                for half in (inputs.take(down, 1).float(), outputs.take(up, 0).float() * scale)
            ]
            self._halves += halves
            self.table[index * NUM_MATRICES + places[name]] = LowRank(*(half.matrix for half in halves))


class StepUpdates:
    """Owns what `struct` points to."""

    def __init__(self, chunks: Sequence[Chunk], adapters: Sequence[Adapter | None]) -> None:
        runs: list[Run] = []
        end = 0
        for chunk, adapter in zip(chunks, adapters, strict=True):
            start, end = end, end + len(chunk.token_ids)
            if adapter:
                firsts = range(start, end, _RUN_ROWS)
                runs += (Run(adapter.table, first, min(_RUN_ROWS, end - first)) for first in firsts)
        max_rank = max(adapter.max_rank for adapter in adapters if adapter)
        self._reduced = Buffer(torch.empty(end, _MATRICES_AT_ONCE * max_rank))
        self.struct = Updates((Run * len(runs))(*runs), len(runs), max_rank, self._reduced.rows)


def _find_narrowest(weight: Tensor) -> torch.dtype:
    """That holds it exactly."""
    exact = (dtype for dtype in (torch.bfloat16, torch.float16) if weight.to(dtype).float().equal(weight))
    return next(exact, torch.float32)
