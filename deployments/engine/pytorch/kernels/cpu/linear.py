"""Weights packed into the panels that the kernels read."""

import contextlib
import math
import mmap
from functools import cached_property

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Library, Matrix, Rows

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.int8, INT4)
_GROUP_SIZE = 32  # integers that share a scale
_GROUP_BYTES = _GROUP_SIZE + 8  # of an input's group
_REGION_BYTES = 256 * 2**20
_SLAB_ELEMENTS = 2**17  # weights widened at a time: few enough to stay in the processor's cache


def count_weight_bytes(dtype: torch.dtype) -> float:
    """Of one weight, with its share of a 16-bit scale."""
    if dtype.is_floating_point:
        return dtype.itemsize
    return (0.5 if dtype == INT4 else 1) + 2 / _GROUP_SIZE


class Arena:
    """Lays weights end to end in huge pages. Every step reads them all, and small pages would slow that."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> Tensor:
        """Zeros."""
        if num_bytes > len(self._free):
            pages = mmap.mmap(-1, max(num_bytes, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(pages, dtype=torch.uint8)
        taken = self._free[:num_bytes]
        self._free = self._free[num_bytes:]
        return taken


class RowBuffer:
    """A float32 matrix as the kernels see it. With `quantized`, it has room for an int8 copy."""

    def __init__(self, tensor: Tensor, quantized: bool = False) -> None:
        self.tensor = tensor
        num_groups = len(tensor) * math.ceil(tensor.shape[1] / _GROUP_SIZE)
        self._groups = torch.empty(num_groups * _GROUP_BYTES, dtype=torch.uint8) if quantized else None
        self.rows = Rows(tensor.data_ptr(), tensor.stride(0), address(self._groups))


class PackedLinear(nn.Module):
    """It copies the weight and keeps the bias. It has `nn.Linear`'s attributes, which a few models read."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, library: Library, arena: Arena
    ) -> None:
        super().__init__()
        self._library = library
        self.out_features, self.in_features = weight.shape
        self.bias = bias
        self.matrix = Matrix(None, address(bias), FORMATS.index(dtype), *weight.shape)
        self._panels = arena.take(library.packed_bytes(self.matrix))
        self.matrix.panels = address(self._panels)
        height = math.ceil(_SLAB_ELEMENTS / weight.shape[1] / library.panel_size) * library.panel_size
        for first in range(0, len(weight), height):
            slab = weight[first : first + height]
            wide = RowBuffer((slab.to(dtype) if dtype.is_floating_point else slab).float().contiguous())
            library.pack(self.matrix, wide.rows, first, len(slab))

    def forward(self, x: Tensor) -> Tensor:
        return multiply(self.matrix, x, self._library)

    @cached_property
    def weight(self) -> Tensor:
        return self.rows(torch.arange(self.out_features))

    def rows(self, indices: Tensor) -> Tensor:
        rows = torch.empty(indices.numel(), self.matrix.num_inputs)
        for index, row in zip(indices.flatten().tolist(), rows, strict=True):
            self._library.unpack_row(self.matrix, index, address(row))
        return rows.view(*indices.shape, -1)


def multiply(matrix: Matrix, x: Tensor, library: Library) -> Tensor:
    inputs = RowBuffer(
        x.reshape(-1, matrix.num_inputs).contiguous(), not FORMATS[matrix.format].is_floating_point
    )
    outputs = RowBuffer(torch.empty(len(inputs.tensor), matrix.num_outputs))
    library.linear(matrix, inputs.rows, len(inputs.tensor), outputs.rows)
    return outputs.tensor.view(*x.shape[:-1], -1)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
