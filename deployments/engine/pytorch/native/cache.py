"""The KV cache in the kernels' layout, and a step's chunks as the kernels read them."""

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.attention import BLOCK_SIZE, Attend, Scoring, reserve
from stopline.deployments.engine.pytorch.batch import Chunk
from stopline.deployments.engine.pytorch.native.library import Attention, Batch, Library
from stopline.deployments.engine.pytorch.native.linear import Buffer
from stopline.deployments.engine.pytorch.sharding import Shard


def pad_head(head_size: int, library: Library) -> int:
    return math.ceil(head_size / library.panel_size) * library.panel_size


class FlatBatch:
    """Owns the arrays that `struct` points to."""

    def __init__(self, chunks: Sequence[Chunk], group_size: int, tile_rows: int, num_blocks: int) -> None:
        self._arrays = token_ids, positions, tables, blocks, logit_rows, tiles = [
            array("i") for _ in range(6)
        ]
        for chunk in chunks:
            count = len(chunk.token_ids)
            # The kernels trust their indices.
            if not chunk.num_logits <= count <= len(chunk.blocks) * BLOCK_SIZE - chunk.start:
                raise ValueError("A chunk lacks blocks for its tokens, or tokens for its logits.")
            first_query = len(token_ids) * group_size
            token_ids.extend(chunk.token_ids)
            positions.extend(range(chunk.start, chunk.start + count))
            tables.extend([len(blocks)] * count)
            blocks.extend(chunk.blocks)
            logit_rows.extend(range(len(token_ids) - chunk.num_logits, len(token_ids)))
            end_query = len(token_ids) * group_size
            for query in range(first_query, end_query, tile_rows):
                tiles.extend((query, min(tile_rows, end_query - query)))
        if max(blocks) >= num_blocks:
            raise ValueError(f"Block {max(blocks)} is beyond the cache.")
        addresses = (values.buffer_info()[0] for values in self._arrays)
        self.struct = Batch(*addresses, len(token_ids), len(logit_rows), len(tiles) // 2)


class NativeCache:
    def __init__(self, shard: Shard, num_blocks: int, library: Library) -> None:
        self.library = library
        self._shard = shard
        self._num_blocks = num_blocks
        block = BLOCK_SIZE * pad_head(shard.head_size, library)
        self._blocks = reserve((shard.num_layers, 2, shard.num_kv_heads, num_blocks, block), torch.float32)

    def describe(self, layer: int, scoring: Scoring) -> Attention:
        shard = self._shard
        keys, values = (half.data_ptr() for half in self._blocks[layer])
        sizes = (self._num_blocks, shard.num_heads, shard.num_kv_heads, shard.head_size)
        return Attention(keys, values, *sizes, scoring.window or 0, scoring.scale, scoring.softcap or 0)

    def flatten(self, chunks: Sequence[Chunk]) -> FlatBatch:
        group_size = self._shard.num_heads // self._shard.num_kv_heads
        return FlatBatch(chunks, group_size, self.library.tile_rows, self._num_blocks)

    def begin_step(self, chunks: Sequence[Chunk]) -> Attend:
        batch = self.flatten(chunks)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            inputs = Buffer(torch.cat((query, key, value), dim=1).flatten(1))
            outputs = Buffer(torch.empty(query.shape).flatten(1))
            self.library.attend(self.describe(layer, scoring), batch.struct, inputs.rows, outputs.rows)
            return outputs.tensor.view(query.shape)

        return attend
