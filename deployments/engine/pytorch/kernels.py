"""The choice of linear layer and KV cache for a device and a precision."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deployments.engine.pytorch.attention import TorchCache
from deployments.engine.pytorch.batch import Chunk
from deployments.engine.pytorch.linear import DenseLinear, FbgemmLinear, Int8Linear, Linear

if TYPE_CHECKING:
    from deployments.engine.pytorch.decoder import Decoder

Forward = Callable[[Sequence[Chunk]], Tensor]  # gives the logits for a rank's share of the vocabulary


class Kernels:
    """torch's operators, for any device. On CPU, arithmetic is in float32 whatever the weights' precision."""

    name = "torch"

    def __init__(self, device: torch.device, weight_dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = weight_dtype
        self.dtype = torch.float32 if device.type == "cpu" else weight_dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Copies the weight, and keeps the bias."""
        if self.weight_dtype == torch.int8:
            return Int8Linear(weight, bias)
        return DenseLinear(weight.to(self.device, self.weight_dtype, copy=True), bias)

    def table(self, weight: Tensor, tied: Linear | None) -> Linear:
        """A layer that can give the weight's rows. `tied` already holds the same weight."""
        return tied or self.linear(weight, None)

    def head_bytes(self, head_size: int) -> int:
        """Of one key or value in the cache."""
        return head_size * self.dtype.itemsize

    def prepare(self, decoder: "Decoder", num_blocks: int) -> Forward:
        """Gives a loaded decoder its cache."""
        shard = decoder.shard
        sizes = (len(decoder.layers), num_blocks, shard.num_kv_heads, shard.head_size)
        cache = TorchCache(*sizes, self.dtype, self.device)
        return lambda chunks: decoder.forward(chunks, cache.begin_step(chunks))


class FbgemmKernels(Kernels):
    """For 16-bit weights on an x86 machine with no compiler."""

    name = "FBGEMM"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return FbgemmLinear(weight.to(self.weight_dtype), bias)

    def table(self, weight: Tensor, tied: Linear | None) -> Linear:
        return super().linear(weight, None)
