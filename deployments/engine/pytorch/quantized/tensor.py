"""A tensor that stays quantized, and unread, while transformers renames and stacks it and a rank cuts it.

Any operation that is not followed here gets the widened values, so a model is right whatever is done to it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.quantized.matrix import QuantizedMatrix, join_rows
from stopline.deployments.engine.pytorch.runtime.torch_compat import WrapperTensor, is_in_place

Read = Callable[[], list[QuantizedMatrix]]  # a matrix, as runs of rows

aten = torch.ops.aten
_UNCHANGED = (aten.detach.default, aten.alias.default, aten.clone.default)


@dataclass(frozen=True)
class MatrixStack:
    """Matrices of one shape."""

    reads: Sequence[Read]
    shape: tuple[int, int]  # outputs and inputs
    is_single: bool = True  # the tensor has no dimension that counts the matrices
    is_transposed: bool = False  # the tensor has the inputs before the outputs

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return (() if self.is_single else (len(self.reads),)) + self.shape[:: -1 if self.is_transposed else 1]

    def axis(self, dim: int) -> int:
        """0 for outputs, 1 for inputs, and -1 for the dimension that counts the matrices."""
        axis = dim % (3 - self.is_single) - (not self.is_single)
        return axis if axis < 0 else axis ^ self.is_transposed


@dataclass
class WidenedCount:
    num_widened: int = 0  # weights


class QuantizedTensor(WrapperTensor):
    stack: MatrixStack
    widened: WidenedCount

    def __new__(
        cls, stack: MatrixStack, widened: WidenedCount, dtype: torch.dtype, device: Any
    ) -> "QuantizedTensor":
        tensor = super().__new__(cls, stack.tensor_shape, dtype, device)
        tensor.stack, tensor.widened = stack, widened
        return tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        self.stack = other.stack
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]

    def read_matrices(self) -> Iterator[list[QuantizedMatrix]] | None:
        """One at a time. None if the codes' groups run along the tensor's outputs, which no kernel reads."""
        return None if self.stack.is_transposed else (read() for read in self.stack.reads)

    def widen(self) -> Tensor:
        stack = self.stack
        self.widened.num_widened += self.numel()
        wide = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        places = wide.mT if stack.is_transposed else wide
        for place, read in zip(places[None] if stack.is_single else places, stack.reads, strict=True):
            place.copy_(torch.cat([part.widen() for part in read()]))
        return wide

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0][0] if func in (aten.cat.default, aten.stack.default) else args[0]
        if isinstance(first, QuantizedTensor):
            if (
                func is aten._to_copy.default
                and (dtype := kwargs.get("dtype", first.dtype)).is_floating_point
            ):
                return QuantizedTensor(first.stack, first.widened, dtype, kwargs.get("device", first.device))
            followed = first.stack if func in _UNCHANGED else _follow(func, first.stack, args)
            if isinstance(followed, list):
                return [QuantizedTensor(each, first.widened, first.dtype, first.device) for each in followed]
            if followed is not None:
                return QuantizedTensor(followed, first.widened, first.dtype, first.device)
        if is_in_place(func) and isinstance(first, QuantizedTensor):
            raise RuntimeError(f"{func} would change a quantized weight in place")
        return func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})


def _widen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widen(each) for each in value]
    return value.widen() if isinstance(value, QuantizedTensor) else value


def _follow(func: Any, stack: MatrixStack, args: Sequence[Any]) -> MatrixStack | list[MatrixStack] | None:
    """None unless the result is again whole matrices, or runs of their rows or columns."""
    reads, shape, is_single, is_transposed = stack.reads, stack.shape, stack.is_single, stack.is_transposed
    if func is aten.t.default or func is aten.transpose.int or func is aten.permute.default:
        dims = list(range(3 - is_single))
        if func is aten.permute.default:
            swaps = [dim % len(dims) for dim in args[1]] == [*dims[:-2], *dims[:-3:-1]]
        else:
            swaps = {stack.axis(dim) for dim in args[1:] or dims} == {0, 1}
        return MatrixStack(reads, shape, is_single, not is_transposed) if swaps else None
    if func is aten.slice.Tensor and all(step == 1 for step in args[4:]):
        dim, (start, end) = (*args, 0)[1], [*args[2:4], None, None][:2]
        return _cut(stack, dim, range(stack.tensor_shape[dim])[start:end])
    if func is aten.split.Tensor:
        dim, whole = (*args, 0)[2], range(stack.tensor_shape[(*args, 0)[2]])
        return [_cut(stack, dim, whole[start : start + args[1]]) for start in whole[:: args[1]]]
    if func in (aten.select.int, aten.unbind.int) and stack.axis((*args, 0)[1]) < 0:
        if func is aten.select.int:
            return MatrixStack([reads[args[2]]], shape, True, is_transposed)
        return [MatrixStack([read], shape, True, is_transposed) for read in reads]
    if func in (aten.cat.default, aten.stack.default) and all(
        isinstance(each, QuantizedTensor) for each in args[0]
    ):
        return _join([each.stack for each in args[0]], (*args, 0)[1], adds_dim=func is aten.stack.default)
    return None


def _cut(stack: MatrixStack, dim: int, kept: range) -> MatrixStack:
    if (axis := stack.axis(dim)) < 0:
        return MatrixStack(stack.reads[kept.start : kept.stop], stack.shape, False, stack.is_transposed)
    reads = [partial(_read_cut, read, axis, kept) for read in stack.reads]
    shape = (len(kept), stack.shape[1]) if axis == 0 else (stack.shape[0], len(kept))
    return MatrixStack(reads, shape, stack.is_single, stack.is_transposed)


def _read_cut(read: Read, axis: int, kept: range) -> list[QuantizedMatrix]:
    if axis == 1:
        return [part.take(1, slice(kept.start, kept.stop)) for part in read()]
    parts, offset = [], 0
    for part in read():
        parts.append(part.take(0, slice(max(0, kept.start - offset), max(0, kept.stop - offset))))
        offset += len(part.codes)
    return [part for part in parts if len(part.codes)] or parts[:1]


def _join(stacks: list[MatrixStack], dim: int, adds_dim: bool) -> MatrixStack | None:
    first = stacks[0]
    if len({(each.is_single, each.is_transposed, len(each.reads), each.shape[1]) for each in stacks}) > 1:
        return None
    if adds_dim:
        if dim != 0 or not first.is_single or any(each.shape != first.shape for each in stacks):
            return None
        return MatrixStack([each.reads[0] for each in stacks], first.shape, False, first.is_transposed)
    if first.axis(dim) != 0:
        return None
    reads = [partial(_read_joined, layers) for layers in zip(*(each.reads for each in stacks), strict=True)]
    shape = sum(each.shape[0] for each in stacks), first.shape[1]
    return MatrixStack(reads, shape, first.is_single, first.is_transposed)


def _read_joined(reads: Sequence[Read]) -> list[QuantizedMatrix]:
    return join_rows([part for read in reads for part in read()])
