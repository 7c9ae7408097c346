"""Linear layers made of torch's own operators."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INT8_GROUP_SIZE = 32  # inputs that share a scale
_SLAB_ELEMENTS = 2**19  # weights widened at a time: few enough to stay in the processor's cache


class Linear(nn.Module):
    """`x @ weight.T + bias`, however the weight is stored."""

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of the weight, so that a tied embedding needs no copy of its own."""
        raise NotImplementedError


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


class DenseLinear(Linear):
    """Works anywhere. A weight narrower than the input is widened a slab at a time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype:
            return F.linear(x, self.weight, self.bias)
        y = torch.cat([F.linear(x, slab.to(x.dtype)) for slab in split_slabs(self.weight)], dim=-1)
        return y if self.bias is None else y + self.bias

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight[indices]


class Int8Linear(Linear):
    """Works anywhere, and saves memory but no time."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.num_inputs = weight.shape[1]
        self.values, self.scales = map(torch.cat, zip(*map(quantize, split_slabs(weight)), strict=True))
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        slabs = split_slabs(self.values)
        scales = self.scales.split(len(slabs[0]))
        y = torch.cat([F.linear(x, self._widen(*slab)) for slab in zip(slabs, scales, strict=True)], dim=-1)
        return y if self.bias is None else y + self.bias

    def rows(self, indices: Tensor) -> Tensor:
        return self._widen(self.values[indices], self.scales[indices])

    def _widen(self, values: Tensor, scales: Tensor) -> Tensor:
        return (values * scales).flatten(-2)[..., : self.num_inputs]


class FbgemmLinear(Linear):
    """float16 weights with float32 arithmetic. It cannot give its rows back."""

    @staticmethod
    def is_available() -> bool:
        """The operators are for x86 with AVX2 only, and deprecated."""
        return (
            torch.backends.quantized.engine in ("x86", "fbgemm")
            and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
            and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
        )

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)
