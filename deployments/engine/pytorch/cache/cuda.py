"""The paged KV cache on the device, and which kernel serves each part of a step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.cache.layout import LONG_SPAN_TOKENS, Shape, lay_out_blocks
from stopline.deployments.engine.pytorch.kernels.attention import Attend, AttentionLayer
from stopline.deployments.engine.pytorch.kernels.cuda.attention import (
    Spans,
    attend_split,
    attend_whole,
    count_programs,
)
from stopline.deployments.engine.pytorch.kernels.cuda.flash import Flash, lay_out_flash
from stopline.deployments.engine.pytorch.kernels.cuda.pages import Pages, write
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity, Chunk


class DeviceCache:
    def __init__(
        self, layers: Sequence[AttentionLayer], capacity: Capacity, dtype: torch.dtype, device: torch.device
    ) -> None:
        """A `dtype` of `uint8` means 8-bit floats."""
        self.windows = list(dict.fromkeys(layer.window for layer in layers))
        self.flash = Flash(layers, dtype, device)
        self.pages = [Pages.allocate(layer, capacity.count(layer.window), dtype, device) for layer in layers]
        # Long spans that give fewer programs have their context split. The interpreter runs one at a time.
        num_processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        )
        self.min_programs = 2 * num_processors
        self._layers = layers

    @staticmethod
    def block_bytes(layer: AttentionLayer, dtype: torch.dtype) -> int:
        return Pages.allocate(layer, 1, dtype, torch.device("meta")).nbytes

    def view_blocks(self, index: int) -> list[Tensor]:
        """A layer's tensors, each as `[blocks, heads, ...]`."""
        return [each.unflatten(0, (-1, BLOCK_SIZE)).transpose(1, 2) for each in self.pages[index].tensors]

    def lay_out(self, chunks: Sequence[Chunk], shape: Shape, is_eager: bool) -> list[list[np.ndarray]]:
        """The two groups of arrays that `begin_step` takes. In a graph only the last array's size varies."""
        takes_flash = is_eager and self.flash.layers and not shape.is_decode
        return [lay_out_flash(chunks) if takes_flash else [], lay_out_blocks(chunks, shape, self.windows)]

    def begin_step(self, shape: Shape, for_flash: Sequence[Tensor], blocks: Sequence[Tensor]) -> Attend:
        *parts, tables = blocks
        by_window = {window: parts[3 * index : 3 * index + 3] for index, window in enumerate(self.windows)}

        def attend(index: int, *tensors: Tensor) -> Tensor:
            layer, pages = self._layers[index], self.pages[index]
            slots, short, long = by_window[layer.window]
            query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in tensors)
            size = (shape.tokens, layer.num_heads, layer.value_size)
            if shape.is_decode:
                output = query.new_empty(size)
                attend_split(layer, pages, Spans(short, tables, 1), query, output, (key, value))
                return output
            write(pages, key, value, slots)
            if for_flash and index in self.flash.layers:
                return self.flash.attend(layer, pages, query, *for_flash)
            output = query.new_zeros(size)  # no span covers the padding
            if shape.long_spans:
                spans = Spans(long, tables, min(LONG_SPAN_TOKENS, shape.tokens), is_long=True)
                attend_long = (
                    attend_split if count_programs(layer, query) < self.min_programs else attend_whole
                )
                attend_long(layer, pages, spans, query, output)
            if shape.short_spans:
                attend_split(layer, pages, Spans(short, tables, shape.width), query, output)
            return output

        return attend
