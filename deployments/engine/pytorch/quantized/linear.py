"""What the products with packed weights share, and the linear layer that is made of them."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.quantized.tensor import QuantizedTensor


class Product(nn.Module):
    """`[rows, inputs]` to `[rows, outputs]`."""

    num_bytes: int


class QuantizedLinear(nn.Module):
    """It has the attributes of `nn.Linear`, since a few models read them."""

    def __init__(self, parts: list[Product], source: QuantizedTensor, bias: Tensor | None) -> None:
        """The outputs of the `parts` lie side by side. `source` has the dtype of the arithmetic."""
        super().__init__()
        self.out_features, self.in_features = source.shape
        self.bias = bias
        self.parts = parts
        self._dtype, self._widen = source.dtype, source.widen

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self._dtype)
        outputs = [part.forward(rows) for part in self.parts]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return (y if self.bias is None else y.add_(self.bias)).view(*x.shape[:-1], self.out_features)

    @cached_property
    def weight(self) -> Tensor:
        return self._widen()


def reorder(x: Tensor, order: Tensor | None) -> Tensor:
    """`[rows, inputs]` in the order of the packed codes."""
    return x.contiguous() if order is None else F.pad(x, (0, 1)).index_select(1, order)


def count_bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
