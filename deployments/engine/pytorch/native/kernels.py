"""`Kernels` that use the compiled library."""

import torch
from torch import Tensor

from deployments.engine.pytorch.decoder import Decoder
from deployments.engine.pytorch.kernels import Forward, Kernels
from deployments.engine.pytorch.linear import Linear
from deployments.engine.pytorch.native.cache import NativeCache, pad_head
from deployments.engine.pytorch.native.library import Library
from deployments.engine.pytorch.native.linear import Arena, PackedLinear
from deployments.engine.pytorch.native.stack import FusedStack, can_fuse


class NativeKernels(Kernels):
    name = "native"

    def __init__(self, weight_dtype: torch.dtype, library: Library) -> None:
        super().__init__(torch.device("cpu"), weight_dtype)
        self._library = library
        self._arena = Arena()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return PackedLinear(weight, bias, self.weight_dtype, self._library, self._arena)

    def head_bytes(self, head_size: int) -> int:
        return super().head_bytes(pad_head(head_size, self._library))

    def prepare(self, decoder: Decoder, num_blocks: int) -> Forward:
        cache = NativeCache(len(decoder.layers), decoder.shard, num_blocks, self._library)
        if can_fuse(decoder):
            return FusedStack(decoder, cache, self.weight_dtype == torch.int8).forward
        return lambda chunks: decoder.forward(chunks, cache.begin_step(chunks))
