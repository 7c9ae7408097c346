"""The choice of linear layer and KV cache for a device and a precision."""

import torch
from torch import Tensor

from deployments.engine.pytorch.attention import BLOCK_SIZE, Cache, TorchCache
from deployments.engine.pytorch.linear import DenseLinear, FbgemmLinear, Int8Linear, Linear
from deployments.engine.pytorch.sharding import Shard


class Kernels:
    """torch's own operators. On CPU, arithmetic is in float32 whatever the weights' precision."""

    def __init__(self, device: torch.device, weight_dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = weight_dtype
        self.dtype = torch.float32 if device.type == "cpu" else weight_dtype
        self._packs = device.type == "cpu" and weight_dtype.itemsize == 2 and FbgemmLinear.is_available()
        self.name = "FBGEMM" if self._packs else "torch"
        self.gives_rows = not self._packs  # whether `linear` makes what `table` does

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Copies the weight, and keeps the bias."""
        if self._packs:
            return FbgemmLinear(weight.to(self.weight_dtype), bias)
        return self.table(weight, bias)

    def table(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """A linear layer that can give its rows."""
        if self.weight_dtype == torch.int8:
            return Int8Linear(weight, bias)
        return DenseLinear(weight.to(self.device, self.weight_dtype, copy=True), bias)

    def block_bytes(self, num_layers: int, shard: Shard) -> int:
        return num_layers * 2 * BLOCK_SIZE * shard.num_kv_heads * shard.head_size * self.dtype.itemsize

    def cache(self, num_layers: int, shard: Shard, num_blocks: int) -> Cache:
        return TorchCache(
            num_layers, num_blocks, shard.num_kv_heads, shard.head_size, self.dtype, self.device
        )
