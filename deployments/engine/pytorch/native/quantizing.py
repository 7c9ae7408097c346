"""Rounds weights to int8."""

import torch
import torch.nn.functional as F
from torch import Tensor

INT8_GROUP_SIZE = 32  # inputs that share a scale
_SLAB_ELEMENTS = 2**19  # weights widened at a time: few enough to stay in the processor's cache


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Zero-padded int8 `[outputs, groups, INT8_GROUP_SIZE]`, and float32 scales `[outputs, groups, 1]`."""
    groups = F.pad(weight.float(), (0, -weight.shape[1] % INT8_GROUP_SIZE)).unflatten(
        1, (-1, INT8_GROUP_SIZE)
    )
    # Scales are stored in 16 bits, so the weights are rounded against the stored value.
    scales = (groups.abs().amax(2, keepdim=True) / 127).bfloat16().float().clamp_min(2.0**-100)
    return (groups / scales).round_().clamp_(-127, 127).to(torch.int8), scales


def split_slabs(weight: Tensor, multiple: int = 1) -> tuple[Tensor, ...]:
    return weight.split(max(1, _SLAB_ELEMENTS // weight[0].numel() // multiple) * multiple)
