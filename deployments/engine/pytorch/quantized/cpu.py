"""Packed weights on the kernel of `kernels/cpu/csrc/quantized.c`."""

import ctypes
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Codes, Library, Matrix
from stopline.deployments.engine.pytorch.kernels.cpu.linear import address, multiply
from stopline.deployments.engine.pytorch.quantized.linear import Product, QuantizedLinear, count_bytes
from stopline.deployments.engine.pytorch.quantized.matrix import PackedMatrix


class CpuProduct(Product):
    """In float32."""

    def __init__(self, library: Library, matrix: PackedMatrix) -> None:
        super().__init__()
        self._library = library
        self._tensors = [
            None if each is None else _split_panels(each, library.panel_size)
            for each in (matrix.words, matrix.scales, matrix.zeros)
        ] + [matrix.order]
        codes = Codes(
            *map(address, self._tensors),
            *(matrix.kind, matrix.num_inputs if matrix.order is None else len(matrix.order)),
            *(len(matrix.words), len(matrix.scales), matrix.group_size),
        )
        self.matrix = Matrix(
            num_outputs=matrix.words.shape[1], num_inputs=matrix.num_inputs, codes=ctypes.pointer(codes)
        )
        self.num_bytes = count_bytes(*self._tensors)

    def forward(self, x: Tensor) -> Tensor:
        return multiply(self.matrix, x, self._library)


def list_parts(linear: QuantizedLinear) -> list[Matrix]:
    """Each with its share of the bias."""
    matrices = [Matrix.from_buffer_copy(cast(CpuProduct, part).matrix) for part in linear.parts]
    if linear.bias is not None:
        for matrix, bias in zip(matrices, linear.bias.split([m.num_outputs for m in matrices]), strict=True):
            matrix.bias = address(bias)
    return matrices


def _split_panels(tensor: Tensor, panel: int) -> Tensor:
    """`[rows, outputs]` to `[panels, rows, panel]`, in new memory."""
    padded = F.pad(tensor, (0, -tensor.shape[1] % panel))
    return padded.unflatten(1, (-1, panel)).transpose(0, 1).clone(memory_format=torch.contiguous_format)
