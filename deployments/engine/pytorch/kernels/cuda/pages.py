"""One layer's keys and values, and the kernel that writes them.

An 8-bit cache holds e4m3 floats, with a scale for each head of each token, so it needs no calibration.
They are converted by shifting bits, because Triton has no e4m3 type before compute capability 8.9.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE

_TILE_SIZE = 2048


class Pages(NamedTuple):
    keys: Tensor  # [slots, heads, key_size]
    values: Tensor  # [slots, heads, value_size]; for latent attention, a view of the keys' first columns
    scales: Tensor | None  # [slots, heads, 2], of a key and a value in an 8-bit cache
    is_latent: bool

    @classmethod
    def allocate(
        cls, layer: AttentionLayer, num_blocks: int, dtype: torch.dtype, device: torch.device
    ) -> "Pages":
        """`uint8` means e4m3."""
        places = (num_blocks * BLOCK_SIZE, layer.num_kv_heads)
        keys = torch.zeros(*places, layer.key_size, dtype=dtype, device=device)
        values = (
            keys[..., : layer.value_size] if layer.is_latent else keys.new_zeros(*places, layer.value_size)
        )
        scales = keys.new_zeros(*places, 2, dtype=torch.float32) if dtype == torch.uint8 else None
        return cls(keys, values, scales, layer.is_latent)

    @property
    def tensors(self) -> list[Tensor]:
        """Those with memory of their own."""
        parts = (self.keys, None if self.is_latent else self.values, self.scales)
        return [part for part in parts if part is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def write(pages: Pages, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """Stores `[tokens, heads, size]` keys and values in one launch. A negative slot is padding."""
    num_tokens, num_heads, key_size = key.shape
    columns = triton.next_power_of_2(max(key_size, value.shape[2]))
    rows = max(1, _TILE_SIZE // columns)
    _write[(triton.cdiv(num_tokens * num_heads, rows),)](
        key, value, slots, pages.keys, pages.values, pages.scales,
        num_tokens, *key.stride()[:2], *value.stride()[:2],
        HEADS=num_heads, KEY=key_size, VALUE=value.shape[2], LATENT=pages.is_latent,
        ROWS=rows, COLUMNS=columns,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens"])
def _write(
    key, value, slots, keys, values, scales, num_tokens, key_token, key_head, value_token, value_head,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    tokens, heads = rows // HEADS, rows % HEADS
    places = tl.load(slots + tokens, tokens < num_tokens, -1).to(tl.int64) * HEADS + heads
    store_vectors(key + tokens * key_token + heads * key_head, keys, scales, places, 0, KEY, COLUMNS)
    if not LATENT:
        sources = value + tokens * value_token + heads * value_head
        store_vectors(sources, values, scales, places, 1, VALUE, COLUMNS)


@triton.jit
def store_vectors(
    sources, cache, scales, places, WHICH: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr
):
    """`sources` and `places` are columns. A negative place is padding. `WHICH` is 1 for values."""
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (places >= 0) & (columns < SIZE)
    vectors = tl.load(sources + columns, mask, 0.0)
    if scales is None:
        tl.store(cache + places * SIZE + columns, vectors, mask)
    else:
        # An e4m3 number is the sign and bits 7 to 13 of a float16 that is 256 times smaller: 1.75 at most.
        wide = vectors.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(wide), 1)[:, None], 1e-30) / 1.75
        bits = (wide / scale).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
        magnitude = ((bits & 0x7FFF) + 0x3F + ((bits >> 7) & 1)) >> 7  # to nearest, ties to even
        tl.store(cache + places * SIZE + columns, (magnitude | (bits >> 8) & 0x80).to(tl.uint8), mask)
        scale += tl.sum(wide * 0.0, 1)[:, None]  # which keeps a NaN from vanishing
        tl.store(scales + places * 2 + WHICH, scale, places >= 0)


@triton.jit
def load_vectors(pointers, mask, DTYPE: tl.constexpr):
    """Zero where masked. From an 8-bit cache, they have yet to be multiplied by their scales."""
    vectors = tl.load(pointers, mask, 0)
    if pointers.dtype.element_ty == tl.uint8:
        bits = vectors.to(tl.uint16)
        vectors = ((bits + (bits & 0x80)) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(DTYPE)
    return vectors
