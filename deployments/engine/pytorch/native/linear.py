"""Weights packed into the panels that the kernels read."""

import contextlib
import math
import mmap

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.native.library import Library, Matrix, Rows
from stopline.deployments.engine.pytorch.native.quantizing import INT8_GROUP_SIZE, quantize, split_slabs

_FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.int8)
_GROUP_BYTES = INT8_GROUP_SIZE + 8
_REGION_BYTES = 256 * 2**20


class Arena:
    """Lays weights end to end in huge pages. Every step reads them all, and small pages would slow that."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> Tensor:
        if num_bytes > len(self._free):
            pages = mmap.mmap(-1, max(num_bytes, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(pages, dtype=torch.uint8)
        taken = self._free[:num_bytes]
        self._free = self._free[num_bytes:]
        return taken


class Buffer:
    """A float32 matrix as the kernels see it. With `quantized`, it has room for an int8 copy."""

    def __init__(self, tensor: Tensor, quantized: bool = False) -> None:
        self.tensor = tensor
        num_groups = len(tensor) * math.ceil(tensor.shape[1] / INT8_GROUP_SIZE)
        self._groups = torch.empty(num_groups * _GROUP_BYTES, dtype=torch.uint8) if quantized else None
        self.rows = Rows(tensor.data_ptr(), tensor.stride(0), address(self._groups))


class PackedLinear(nn.Module):
    """`x @ weight.T + bias`. It copies the weight, and keeps the bias."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, library: Library, arena: Arena
    ) -> None:
        super().__init__()
        self._library = library
        self._quantized = dtype == torch.int8
        self._bias = bias
        panel = library.panel_size
        panel_bytes = _pack(weight[:1], dtype, panel).numel()
        self._panels = arena.take(math.ceil(len(weight) / panel) * panel_bytes).view(-1, panel_bytes)
        slabs = split_slabs(weight, multiple=panel)
        for slab, place in zip(slabs, self._panels.split(math.ceil(len(slabs[0]) / panel)), strict=True):
            place.copy_(_pack(slab, dtype, panel))
        self.matrix = Matrix(address(self._panels), address(bias), _FORMATS.index(dtype), *weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        inputs = Buffer(x.reshape(-1, self.matrix.num_inputs).contiguous(), self._quantized)
        outputs = Buffer(torch.empty(len(inputs.tensor), self.matrix.num_outputs))
        self._library.linear(self.matrix, inputs.rows, len(inputs.tensor), outputs.rows)
        return outputs.tensor.view(*x.shape[:-1], -1)

    def rows(self, indices: Tensor) -> Tensor:
        rows = torch.empty(indices.numel(), self.matrix.num_inputs)
        for index, row in zip(indices.flatten().tolist(), rows, strict=True):
            self._library.unpack_row(self.matrix, index, address(row))
        return rows.view(*indices.shape, -1)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _pack(weight: Tensor, dtype: torch.dtype, panel: int) -> Tensor:
    """The bytes of each panel, laid out as `kernels.h` says."""
    weight = F.pad(weight, (0, 0, 0, -len(weight) % panel))
    if dtype != torch.int8:
        return _pack_floats(weight.to(dtype), panel).flatten(1)
    values, scales = quantize(weight)
    # Four neighbouring inputs stay together, as one 32-bit word.
    words = values.view(torch.int32).unflatten(0, (-1, panel)).permute(0, 2, 3, 1).flatten(2)
    parts = (words.contiguous().view(torch.uint8), _pack_floats(scales[..., 0].bfloat16(), panel))
    return torch.cat(parts, dim=2).flatten(1)


def _pack_floats(weight: Tensor, panel: int) -> Tensor:
    """`[outputs, inputs]` to the bytes of `[panels, inputs, panel]`."""
    halves = weight.unflatten(0, (-1, 2, panel // 2))
    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    return halves.permute(order).flatten(2).contiguous().view(torch.uint8)
