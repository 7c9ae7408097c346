"""Weights packed into the panels that the kernels read."""

import math
from enum import IntEnum
from functools import cached_property

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Library, Matrix, Rows
from stopline.deployments.engine.pytorch.runtime.memory import reserve

_GROUP_SIZE = 32  # inputs that are rounded together, and integers that share a scale
_GROUP_BYTES = 2 * _GROUP_SIZE  # at most, once rounded
_LINE = 16  # floats in a line of the processor's cache
_REGION_BYTES = 256 * 2**20
_SLAB_ELEMENTS = 2**17  # weights widened at a time: few enough to stay in the processor's cache


class Format(IntEnum):
    """Of packed weights. Those of the first three multiply float32 inputs, and the others rounded ones."""

    FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, BFLOAT16_PAIRS = range(6)

    @staticmethod
    def of(dtype: torch.dtype) -> "Format":
        return Format[str(dtype).removeprefix("torch.").upper()]

    @property
    def rounds_inputs(self) -> bool:
        return self >= Format.INT8

    @property
    def weight_bytes(self) -> float:
        """Of one weight, with its share of a 16-bit scale."""
        return (4, 2, 2, 1 + 2 / _GROUP_SIZE, 0.5 + 2 / _GROUP_SIZE, 2)[self]


class Arena:
    """Lays weights end to end in huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, num_bytes: int) -> Tensor:
        """Zeros."""
        if num_bytes > len(self._free):
            self._free = reserve([max(num_bytes, _REGION_BYTES)], torch.uint8)
        taken = self._free[:num_bytes]
        self._free = self._free[num_bytes:]
        return taken


class RowBuffer:
    """A float32 matrix as the kernels see it, with room for the copy that weights of this format read."""

    def __init__(self, tensor: Tensor, form: Format = Format.FLOAT32) -> None:
        self.tensor = tensor
        self.rows = Rows(tensor.data_ptr(), tensor.stride(0), None, form)
        if form.rounds_inputs:
            num_groups = len(tensor) * math.ceil(tensor.shape[1] / _GROUP_SIZE)
            self._groups = torch.empty(num_groups * _GROUP_BYTES, dtype=torch.uint8)
            self.rows.groups = self._groups.data_ptr()

    @staticmethod
    def padded(num_rows: int, width: int, form: Format = Format.FLOAT32) -> "RowBuffer":
        """With a vector of padding, and an odd number of lines so that rows fall in different cache sets."""
        return RowBuffer(torch.zeros(num_rows, ((math.ceil(width / _LINE) + 1) | 1) * _LINE), form)


class PackedLinear(nn.Module):
    """It copies the weight and keeps the bias. It has `nn.Linear`'s attributes, which a few models read."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, form: Format, library: Library, arena: Arena
    ) -> None:
        super().__init__()
        self._library = library
        self.out_features, self.in_features = weight.shape
        self.bias = bias
        self.matrix = Matrix(None, address(bias), form, *weight.shape)
        self._panels = arena.take(library.packed_bytes(self.matrix))
        self.matrix.panels = address(self._panels)
        height = math.ceil(_SLAB_ELEMENTS / weight.shape[1] / library.panel_size) * library.panel_size
        for first in range(0, len(weight), height):
            slab = weight[first : first + height]
            wide = RowBuffer(slab.float().contiguous())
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
    inputs = RowBuffer(x.reshape(-1, matrix.num_inputs).contiguous(), Format(matrix.format))
    outputs = RowBuffer(torch.empty(len(inputs.tensor), matrix.num_outputs))
    library.linear(matrix, inputs.rows, len(inputs.tensor), outputs.rows)
    return outputs.tensor.view(*x.shape[:-1], -1)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
