"""The one form into which every quantized matrix is read, and its packing for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_MULTIPLE = 16  # the kernels take a group's inputs this many at a time

_E2M1_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class CodeType(IntEnum):
    """What a code stands for. `csrc/quantized.c` has the same numbers."""

    UINT4 = 0
    UINT8 = 1
    E2M1 = 2
    E4M3 = 3

    @property
    def num_bits(self) -> int:
        return 4 if self in (CodeType.UINT4, CodeType.E2M1) else 8

    def values(self, codes: Tensor) -> Tensor:
        if self == CodeType.E2M1:
            return torch.cat((_E2M1_SIZES, -_E2M1_SIZES))[codes.int()]
        return (codes.view(torch.float8_e4m3fn) if self == CodeType.E4M3 else codes).float()


class PackedMatrix(NamedTuple):
    """A matrix as the kernels read it. Each group has `group_size` inputs; only the last may have fewer."""

    kind: CodeType
    words: Tensor  # int32 [inputs * bits / 32, outputs]; the first input is in the lowest bits
    scales: Tensor  # [groups, outputs]
    zeros: Tensor | None
    num_inputs: int
    group_size: int
    order: Tensor | None  # the input for each place, if they have moved; the one after the last is a zero


@dataclass(frozen=True)
class QuantizedMatrix:
    """`weight[o, i] = (value(codes[o, i]) - zeros[o, g]) * scales[o, g]`, where `g = groups[i]`."""

    kind: CodeType
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor | None  # likewise; integers have them, and floats do not
    groups: Tensor  # [inputs]

    def widen(self) -> Tensor:
        values = self.kind.values(self.codes)
        if self.zeros is not None:
            values -= self.zeros[:, self.groups]
        return values.mul_(self.scales[:, self.groups])

    def take(self, dim: int, index: slice) -> "QuantizedMatrix":
        if dim == 1:
            return replace(self, codes=self.codes[:, index], groups=self.groups[index])
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros)

    def pack(self) -> PackedMatrix:
        used, groups, counts = self.groups.unique(return_inverse=True, return_counts=True)
        size, num_inputs = _round_up(int(counts.max())), len(groups)
        codes, order = self.codes, None
        if not torch.equal(groups, torch.arange(num_inputs) // size):
            # GPTQ's act-order scatters a group, and a rank's share may begin inside one.
            ranks, inputs = groups.sort(stable=True)
            places = ranks * size + torch.arange(num_inputs) - (counts.cumsum(0) - counts)[ranks]
            order = torch.full((len(used) * size,), num_inputs).index_copy_(0, places, inputs)
            codes = F.pad(codes, (0, 1))[:, order]
        codes = F.pad(codes, (0, _round_up(codes.shape[1]) - codes.shape[1]))
        if self.kind.num_bits == 4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        words = codes.contiguous().view(torch.int32).T
        zeros = None if self.zeros is None else self.zeros[:, used].T
        return PackedMatrix(self.kind, words, self.scales[:, used].T, zeros, num_inputs, size, order)


def join_rows(parts: Sequence[QuantizedMatrix]) -> list[QuantizedMatrix]:
    """One matrix on top of the next. They stay separate unless their codes and groups are alike."""
    first = parts[0]
    if len(parts) == 1 or not all(
        part.kind == first.kind
        and part.scales.shape[1] == first.scales.shape[1]
        and torch.equal(part.groups, first.groups)
        for part in parts
    ):
        return list(parts)
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return [QuantizedMatrix(first.kind, codes, scales, torch.cat(zeros) if zeros else None, first.groups)]


def _round_up(count: int) -> int:
    return -(-count // GROUP_MULTIPLE) * GROUP_MULTIPLE
