"""Packed weights on the kernel of `native/coded.c`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stopline.deployments.engine.pytorch.native.bindings import CodedMatrix, Library
from stopline.deployments.engine.pytorch.quantized.coded import Words
from stopline.deployments.engine.pytorch.quantized.linear import Product, count_bytes, reorder


class CpuProduct(Product):
    """In float32."""

    def __init__(self, library: Library, matrix: Words) -> None:
        super().__init__()
        self._library, self._order = library, matrix.order
        self._num_outputs, panel = matrix.words.shape[1], library.panel_size
        self._tensors = [
            None if each is None else _split_panels(each, panel)
            for each in (matrix.words, matrix.scales, matrix.zeros)
        ]
        num_panels = -(-self._num_outputs // panel)
        self._width = num_panels * panel
        self._matrix = CodedMatrix(
            *(None if each is None else each.data_ptr() for each in self._tensors),
            *(matrix.kind, num_panels, matrix.num_inputs if matrix.order is None else len(matrix.order)),
            *(len(matrix.words), len(matrix.scales), matrix.group_size),
        )
        self.num_bytes = count_bytes(*self._tensors, matrix.order)

    def forward(self, x: Tensor) -> Tensor:
        x, y = reorder(x, self._order), torch.zeros(len(x), self._width)
        self._library.coded_linear(self._matrix, x.data_ptr(), len(x), y.data_ptr())
        return y[:, : self._num_outputs].contiguous()


def _split_panels(tensor: Tensor, panel: int) -> Tensor:
    """`[rows, outputs]` to `[panels, rows, panel]`, in new memory."""
    padded = F.pad(tensor, (0, -tensor.shape[1] % panel))
    return padded.unflatten(1, (-1, panel)).transpose(0, 1).clone(memory_format=torch.contiguous_format)
