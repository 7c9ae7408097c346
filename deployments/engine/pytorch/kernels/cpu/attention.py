"""The KV cache in the kernels' layout, and a step's chunks as the kernels read them."""

import math
from array import array
from collections.abc import Sequence
from ctypes import c_int

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import Attend, AttentionLayer
from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Attention, Library, TokenBatch
from stopline.deployments.engine.pytorch.kernels.cpu.linear import RowBuffer
from stopline.deployments.engine.pytorch.runtime.memory import reserve
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity, Chunk


class FlatBatch:
    """Owns the arrays that `struct` points to."""

    def __init__(
        self, chunks: Sequence[Chunk], window: int | None, group_size: int, tile_size: int, num_blocks: int
    ) -> None:
        self._arrays = token_ids, positions, tables, blocks, logit_rows, tiles = [
            array("i") for _ in range(6)
        ]
        for chunk in chunks:
            count, table = len(chunk.token_ids), chunk.table(window)
            # The kernels trust their indices.
            if not chunk.num_logits <= count <= len(table) * BLOCK_SIZE - chunk.start:
                raise ValueError("A chunk lacks blocks for its tokens, or tokens for its logits.")
            first_query = len(token_ids) * group_size
            token_ids.extend(chunk.token_ids)
            positions.extend(range(chunk.start, chunk.start + count))
            tables.extend([len(blocks)] * count)
            blocks.extend(table)
            logit_rows.extend(range(len(token_ids) - chunk.num_logits, len(token_ids)))
            end_query = len(token_ids) * group_size
            for query in range(first_query, end_query, tile_size):
                tiles.extend((query, min(tile_size, end_query - query)))
        if max(blocks) >= num_blocks:
            raise ValueError(f"Block {max(blocks)} is beyond the cache.")
        addresses = (values.buffer_info()[0] for values in self._arrays[1:])
        ids = (c_int * len(token_ids)).from_buffer(token_ids)
        self.struct = TokenBatch(ids, *addresses, len(token_ids), len(logit_rows), len(tiles) // 2)


class NativeCache:
    def __init__(self, layers: Sequence[AttentionLayer], capacity: Capacity, library: Library) -> None:
        self.library = library
        self._layers = layers
        self._capacity = capacity
        self._blocks = [
            reserve((capacity.count(layer.window), self.block_bytes(layer, library)), torch.uint8)
            for layer in layers
        ]

    @staticmethod
    def can_hold(layer: AttentionLayer) -> bool:
        is_plain = not (layer.scoring.is_chunked or layer.scoring.sees_runs)
        return is_plain and layer.sinks is None and layer.key_size == layer.value_size

    @staticmethod
    def block_bytes(layer: AttentionLayer, library: Library) -> int:
        head_size = math.ceil(layer.key_size / library.panel_size) * library.panel_size
        return 2 * layer.num_kv_heads * BLOCK_SIZE * head_size * torch.float32.itemsize

    def view_blocks(self, index: int) -> list[Tensor]:
        """A layer's keys and its values, each as `[blocks, heads, ...]`."""
        blocks, num_heads = self._blocks[index], self._layers[index].num_kv_heads
        return list(blocks.view(2, num_heads, len(blocks), -1).transpose(1, 2))

    def describe(self, index: int) -> Attention:
        layer, blocks = self._layers[index], self._blocks[index]
        keys, values = (half.data_ptr() for half in blocks.view(2, -1))
        sizes = (len(blocks), layer.num_heads, layer.num_kv_heads, layer.key_size)
        return Attention(
            keys, values, *sizes, layer.window or 0, layer.scoring.scale, layer.scoring.softcap or 0
        )

    def flatten(self, chunks: Sequence[Chunk], index: int) -> FlatBatch:
        """For all layers with the same window and group size as this one."""
        layer = self._layers[index]
        num_blocks = self._capacity.count(layer.window)
        return FlatBatch(chunks, layer.window, layer.group_size, self.library.tile_queries, num_blocks)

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
