"""The KV cache in the kernels' layout, and a step's chunks as the kernels read them."""

import math
from array import array
from collections.abc import Sequence
from ctypes import c_int

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import Attend, AttentionLayer
from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Attention, Library, TokenBatch
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Format, RowBuffer, address
from stopline.deployments.engine.pytorch.runtime.memory import reserve
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity, Chunk

_TILE_FIELDS = 5
_WHOLE = -1  # the slot of a tile that is not split


class FlatBatch:
    """Owns the arrays that `struct` points to."""

    def __init__(
        self, chunks: Sequence[Chunk], layer: AttentionLayer, library: Library, slot_bytes: int
    ) -> None:
        token_ids, positions, tables, blocks, logit_rows = (array("i") for _ in range(5))
        self._layer, self._library = layer, library
        self._tiles, self._splits, self._num_slots = array("i"), array("i"), 0
        for chunk in chunks:
            count, table = len(chunk.token_ids), chunk.table(layer.window)
            # The kernels trust their indices.
            if not chunk.num_logits <= count <= len(table) * BLOCK_SIZE - chunk.start:
                raise ValueError("A chunk lacks blocks for its tokens, or tokens for its logits.")
            self._add_tiles(len(token_ids), chunk.start, count)
            token_ids.extend(chunk.token_ids)
            positions.extend(range(chunk.start, chunk.start + count))
            tables.extend([len(blocks)] * count)
            blocks.extend(table)
            logit_rows.extend(range(len(token_ids) - chunk.num_logits, len(token_ids)))
        self.last_block = max(blocks)
        self._arrays = positions, tables, blocks, logit_rows, self._tiles, self._splits
        self._parts = torch.empty(self._num_slots * slot_bytes, dtype=torch.uint8) if self._splits else None
        self.struct = TokenBatch(
            (c_int * len(token_ids)).from_buffer(token_ids),
            *(values.buffer_info()[0] for values in self._arrays),
            address(self._parts),
            *(len(token_ids), len(logit_rows)),
            *(len(self._tiles) // _TILE_FIELDS, len(self._splits) // _TILE_FIELDS),
        )

    def _add_tiles(self, first_token: int, start: int, count: int) -> None:
        """A chunk with many queries is shared out by them, and one with few by the spans of its context."""
        window, group_size, tile_size = self._layer.window, self._layer.group_size, self._library.tile_queries
        first_span = max(0, start - window + 1) // self._library.span_size if window else 0
        end_span = (start + count - 1) // self._library.span_size + 1
        first, num_queries = first_token * group_size, count * group_size
        if num_queries > tile_size or end_span - first_span == 1:
            for done in range(0, num_queries, tile_size):
                self._tiles.extend(
                    (first + done, min(tile_size, num_queries - done), first_span, end_span, _WHOLE)
                )
            return
        self._splits.extend((first, num_queries, first_span, end_span, self._num_slots))
        for span in range(first_span, end_span):
            self._tiles.extend((first, num_queries, span, span + 1, self._num_slots))
            self._num_slots += num_queries


class NativeCache:
    def __init__(
        self, layers: Sequence[AttentionLayer], capacity: Capacity, dtype: torch.dtype, library: Library
    ) -> None:
        """`dtype` is float32 or float16."""
        self.library = library
        self._layers = layers
        self._capacity = capacity
        self._blocks = [
            reserve((capacity.count(layer.window), layer.num_kv_heads, _count_numbers(layer, library)), dtype)
            for layer in layers
        ]
        # Of one query's softmax over a span, in every key-value head.
        self._slot_bytes = max(
            (each.num_kv_heads * (library.softmax_bytes + 4 * _pad_head(each, library)) for each in layers),
            default=0,
        )

    @staticmethod
    def can_hold(layer: AttentionLayer) -> bool:
        is_plain = not (layer.scoring.is_chunked or layer.scoring.sees_runs)
        return is_plain and layer.sinks is None and layer.key_size == layer.value_size

    @staticmethod
    def block_bytes(layer: AttentionLayer, dtype: torch.dtype, library: Library) -> int:
        return layer.num_kv_heads * _count_numbers(layer, library) * dtype.itemsize

    def view_blocks(self, index: int) -> list[Tensor]:
        """A layer's tensors, each as `[blocks, heads, ...]`."""
        return [self._blocks[index]]

    def describe(self, index: int) -> Attention:
        layer, blocks = self._layers[index], self._blocks[index]
        sizes = layer.num_heads, layer.num_kv_heads, layer.key_size, layer.window or 0
        scoring = layer.scoring.scale, layer.scoring.softcap or 0
        return Attention(blocks.data_ptr(), Format.of(blocks.dtype), *sizes, *scoring)

    def flatten(self, chunks: Sequence[Chunk], index: int) -> FlatBatch:
        """For all layers with the same window and group size as this one."""
        layer = self._layers[index]
        batch = FlatBatch(chunks, layer, self.library, self._slot_bytes)
        if batch.last_block >= self._capacity.count(layer.window):
            raise ValueError(f"Block {batch.last_block} is beyond the cache.")
        return batch

    def begin_step(self, chunks: Sequence[Chunk]) -> Attend:
        batches: dict[tuple[int | None, int], FlatBatch] = {}

        def attend(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            kind = (self._layers[index].window, self._layers[index].group_size)
            if kind not in batches:
                batches[kind] = self.flatten(chunks, index)
            inputs = RowBuffer(torch.cat((query, key, value), dim=1).flatten(1).contiguous())
            outputs = RowBuffer(torch.empty(query.shape).flatten(1))
            self.library.attend(self.describe(index), batches[kind].struct, inputs.rows, outputs.rows)
            return outputs.tensor.view(query.shape)

        return attend


def _pad_head(layer: AttentionLayer, library: Library) -> int:
    return math.ceil(layer.key_size / library.panel_size) * library.panel_size


def _count_numbers(layer: AttentionLayer, library: Library) -> int:
    """Of one key-value head in a block."""
    return 2 * BLOCK_SIZE * _pad_head(layer, library)
