"""The grouped matrix product: each row goes through its own expert's weights, in one launch.

torch's `grouped_mm` reads the groups' sizes back to the host unless it has bfloat16 on compute capability
9 or 10, which would stall the step and rule out capture.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Routing(NamedTuple):
    """Pairs of a token and an expert, sorted by expert."""

    order: Tensor  # [pairs]
    bounds: Tensor  # [experts + 1]: where each expert's pairs begin in `order`


def route(expert_ids: Tensor, num_experts: int) -> Routing:
    """An id of `num_experts` is another rank's expert."""
    ids, order = expert_ids.reshape(-1).int().sort()
    return Routing(
        order, torch.searchsorted(ids, torch.arange(num_experts + 1, dtype=ids.dtype, device=ids.device))
    )


def multiply(inputs: Tensor, weights: Tensor, biases: Tensor | None, routing: Routing) -> Tensor:
    """`[pairs, outputs]` from weights of `[experts, outputs, inputs]`; zero for another rank's pairs.

    `inputs` has a row for each pair, or one for each token.
    """
    num_pairs, (num_experts, num_outputs, num_inputs) = len(routing.order), weights.shape
    output = inputs.new_zeros(num_pairs, num_outputs)
    rows, columns = (16, 64) if num_pairs <= 16 * num_experts else (64, 128)
    most_tiles = num_pairs // rows + min(num_experts, num_pairs)
    _multiply[(triton.cdiv(num_outputs, columns) * most_tiles,)](
        inputs.contiguous(), weights, None if biases is None else biases.contiguous(), *routing, output,
        *weights.stride(), EXPERTS=num_experts, OUTPUTS=num_outputs, INPUTS=num_inputs,
        PAIRS_PER_ROW=num_pairs // len(inputs), EXPERT_BLOCK=triton.next_power_of_2(num_experts),
        ROWS=rows, COLUMNS=columns, DEPTH=2**14 // (columns * inputs.itemsize), num_stages=3,
    )  # fmt: skip
    return output


@triton.jit
def find_tile(order, bounds, tile, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """Each expert's pairs fill whole tiles. Gives this one's expert and pairs, and which rows have a pair."""
    experts = tl.arange(0, EXPERT_BLOCK)
    starts = tl.load(bounds + experts, experts < EXPERTS, 0)
    num_tiles = tl.cdiv(tl.load(bounds + experts + 1, experts < EXPERTS, 0) - starts, ROWS).to(tl.int32)
    is_before = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32)).to(tl.int64)  # `EXPERTS` or more, for a tile after the last
    rows = tl.load(bounds + expert, expert < EXPERTS, 0) + tl.arange(0, ROWS)
    rows += (tile - tl.sum(tl.where(is_before, num_tiles, 0))) * ROWS
    is_row = rows < tl.load(bounds + expert + 1, expert < EXPERTS, 0)
    return expert, tl.load(order + rows, is_row, 0), is_row


@triton.jit
def _multiply(
    inputs, weights, biases, order, bounds, output, expert_stride, output_stride, input_stride,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take the same columns for neighbouring rows, so they share weights in L2.
    most_tiles = tl.num_programs(0) // ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    tile, first_column = tl.program_id(0) % most_tiles, tl.program_id(0) // most_tiles * COLUMNS
    expert, pairs, is_row = find_tile(order, bounds, tile, EXPERTS, EXPERT_BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    pairs = pairs[:, None]

    columns = (first_column + tl.arange(0, COLUMNS))[None, :]
    depths = tl.arange(0, DEPTH)
    lefts = inputs + pairs // PAIRS_PER_ROW * INPUTS + depths[None, :]
    rights = weights + expert * expert_stride + columns * output_stride + depths[:, None] * input_stride
    sums = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for depth in range(0, INPUTS, DEPTH):
        is_input = depth + depths < INPUTS
        left = tl.load(lefts + depth, is_row[:, None] & is_input[None, :], 0.0)
        right = tl.load(rights + depth * input_stride, is_input[:, None] & (columns < OUTPUTS), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if biases is not None:
        sums += tl.load(biases + expert * OUTPUTS + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    tl.store(
        output + pairs * OUTPUTS + columns,
        sums.to(output.dtype.element_ty),
        is_row[:, None] & (columns < OUTPUTS),
    )
