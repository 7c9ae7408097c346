"""Single kernels for what transformers spells as eight or ten, each of which a small step would wait for."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_SIZE = 2048


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Normalizes the last dimension and scales it by `offset + weight`."""
    inputs, size = inputs.contiguous(), len(weight)
    output = torch.empty_like(inputs)
    num_rows, columns = inputs.numel() // size, triton.next_power_of_2(size)
    rows = max(1, _TILE_SIZE // columns)
    _rms_norm[(triton.cdiv(num_rows, rows),)](
        inputs, weight, output, num_rows, epsilon, offset,
        SIZE=size, ROWS=rows, COLUMNS=columns, num_warps=min(rows * columns // 512, 16),
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["num_rows"])
def _rms_norm(
    inputs, weight, output, num_rows, epsilon, offset,
    SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places, mask = rows * SIZE + columns, (rows < num_rows) & (columns < SIZE)
    values = tl.load(inputs + places, mask, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, columns < SIZE, 0.0).to(tl.float32) + offset
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + epsilon) * gains
    tl.store(output + places, values.to(output.dtype.element_ty), mask)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary positions on `[1, heads, tokens, size]`, from `[1, tokens, rotated]` tables.

    Column `i` turns with column `i + rotated / 2`, and those past `rotated` stay as they are.
    """
    query, key = (each if each.stride(3) == 1 else each.contiguous() for each in (query, key))
    _, num_heads, num_tokens, size = query.shape
    both = query.new_empty(1, num_tokens, num_heads + key.shape[1], size)
    columns = triton.next_power_of_2(size)
    rows = max(1, _TILE_SIZE // columns)
    _rotate[(triton.cdiv(both.numel() // size, rows),)](
        query, key, cos.contiguous(), sin.contiguous(), both,
        num_tokens, *query.stride()[1:3], *key.stride()[1:3],
        HEADS=num_heads, ALL_HEADS=both.shape[2], SIZE=size, ROTATED=cos.shape[-1],
        ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return both[:, :, :num_heads].transpose(1, 2), both[:, :, num_heads:].transpose(1, 2)


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate(
    query, key, cos, sin, output, num_tokens, query_head, query_token, key_head, key_token,
    HEADS: tl.constexpr, ALL_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is a head of a token: the query's heads, and then the key's."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens, heads, columns = rows // ALL_HEADS, rows % ALL_HEADS, tl.arange(0, COLUMNS)[None, :]
    mask = (tokens < num_tokens) & (columns < SIZE)
    is_low, is_rotated = columns < ROTATED // 2, mask & (columns < ROTATED)
    partners = tl.where(is_low, columns + ROTATED // 2, columns - ROTATED // 2)
    queries = query + tokens * query_token + heads * query_head
    keys = key + tokens * key_token + (heads - HEADS) * key_head
    own = _load_either(queries + columns, keys + columns, heads < HEADS, mask)
    other = _load_either(queries + partners, keys + partners, heads < HEADS, is_rotated)
    own *= tl.load(cos + tokens * ROTATED + columns, is_rotated, 1.0).to(tl.float32)
    other *= tl.load(sin + tokens * ROTATED + columns, is_rotated, 0.0).to(tl.float32)
    turned = tl.where(is_low, own - other, own + other)
    tl.store(output + rows * SIZE + columns, turned.to(output.dtype.element_ty), mask)


@triton.jit
def _load_either(first, second, is_first, mask):
    values = tl.load(first, mask & is_first, 0.0).to(tl.float32)
    return values + tl.load(second, mask & ~is_first, 0.0).to(tl.float32)
