"""`Kernels` that use the compiled library."""

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels import Kernels
from stopline.deployments.engine.pytorch.linear import Linear
from stopline.deployments.engine.pytorch.native.cache import NativeCache, pad_head
from stopline.deployments.engine.pytorch.native.library import Library
from stopline.deployments.engine.pytorch.native.linear import Arena, PackedLinear
from stopline.deployments.engine.pytorch.sharding import Shard


class NativeKernels(Kernels):
    name = "native"

    def __init__(self, weight_dtype: torch.dtype, library: Library) -> None:
        super().__init__(torch.device("cpu"), weight_dtype)
        self._library = library
        self._arena = Arena()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return PackedLinear(weight, bias, self.weight_dtype, self._library, self._arena)

    def cache(self, shard: Shard, num_blocks: int) -> NativeCache:
        return NativeCache(shard, num_blocks, self._library)

    def _pad_head(self, head_size: int) -> int:
        return pad_head(head_size, self._library)
