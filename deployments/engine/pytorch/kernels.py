"""The choice of linear layer and KV cache for a device and a precision."""

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.attention import BLOCK_SIZE, Cache, TorchCache
from stopline.deployments.engine.pytorch.linear import DenseLinear, FbgemmLinear, Int8Linear, Linear
from stopline.deployments.engine.pytorch.sharding import Shard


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

    def block_bytes(self, shard: Shard) -> int:
        """Of a rank's keys and values in one block of the cache."""
        head_bytes = self._pad_head(shard.head_size) * self.dtype.itemsize
        return 2 * BLOCK_SIZE * shard.num_layers * shard.num_kv_heads * head_bytes

    def cache(self, shard: Shard, num_blocks: int) -> Cache:
        heads = (shard.num_kv_heads, shard.head_size)
        return TorchCache(shard.num_layers, num_blocks, heads, self.dtype, self.device)

    def _pad_head(self, head_size: int) -> int:
        return head_size


class FbgemmKernels(Kernels):
    """For 16-bit weights on an x86 machine with no compiler."""

    name = "FBGEMM"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return FbgemmLinear(weight.to(self.weight_dtype), bias)

    def table(self, weight: Tensor, tied: Linear | None) -> Linear:
        return super().linear(weight, None)
