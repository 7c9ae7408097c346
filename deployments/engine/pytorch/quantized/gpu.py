"""Packed weights on a Triton kernel, which widens each tile in registers and never waits for the host."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.cuda.experts import Routing, find_tile
from stopline.deployments.engine.pytorch.quantized.linear import Product, count_bytes, reorder
from stopline.deployments.engine.pytorch.quantized.matrix import PackedMatrix
from stopline.deployments.engine.pytorch.runtime.memory import narrow

_MOST_DEPTH = 64
# A program waits for each small tile in turn, so only many at once can keep the memory busy.
_BUSY_PROGRAMS = 1024
_MAX_SPLITS = 16
_INTERPRETED_SPLITS = 2


class GpuProduct(Product):
    """Through one matrix or through each row's own expert."""

    def __init__(self, device: torch.device, *matrices: PackedMatrix) -> None:
        """Several matrices must have one form, and their inputs in order."""
        super().__init__()
        first = matrices[0]
        self._num_bits, self._group_size = first.kind.num_bits, first.group_size
        self._order = None if first.order is None else first.order.to(device)
        self._words = torch.stack([each.words for each in matrices]).contiguous().to(device)
        self._scales = narrow(torch.stack([each.scales for each in matrices])).contiguous().to(device)
        zeros = [each.zeros for each in matrices if each.zeros is not None]
        self._zeros = torch.stack(zeros).contiguous().to(device, torch.uint8) if zeros else None
        self.num_bytes = count_bytes(self._words, self._scales, self._zeros, self._order)

    def forward(self, x: Tensor, biases: Tensor | None = None, routing: Routing | None = None) -> Tensor:
        """With a routing, the result has a row for each pair, and `x` one for each pair or each token."""
        x, group_size = reorder(x, self._order), self._group_size
        num_experts, num_words, num_outputs = self._words.shape
        num_pairs = len(x) if routing is None else len(routing.order)
        rows, columns = (16, 32) if num_pairs <= 16 * num_experts else (64, 128)
        most_tiles = num_pairs // rows + min(num_experts, num_pairs)
        grid, depth = (
            (most_tiles, triton.cdiv(num_outputs, columns)),
            min(_MOST_DEPTH, group_size & -group_size),
        )
        # With few rows, the inputs are split among programs too. Their sums are added in a fixed order.
        most_splits = 1 if rows > 16 else _INTERPRETED_SPLITS if x.is_cpu else _MAX_SPLITS
        num_steps = triton.cdiv(x.shape[1], depth)
        share = triton.cdiv(num_steps, min(triton.cdiv(_BUSY_PROGRAMS, math.prod(grid)), most_splits))
        num_splits = triton.cdiv(num_steps, share)
        output = (x.new_empty if routing is None else x.new_zeros)(
            num_splits, num_pairs, num_outputs, dtype=torch.float32 if num_splits > 1 else x.dtype
        )
        _multiply_packed[(*grid, num_splits)](
            x, self._words, self._scales, self._zeros, biases, *(routing or (None, None)), output, num_pairs,
            share, EXPERTS=num_experts, EXPERT_BLOCK=triton.next_power_of_2(num_experts),
            PAIRS_PER_ROW=num_pairs // len(x), OUTPUTS=num_outputs, INPUTS=x.shape[1], WORDS=num_words,
            GROUPS=self._scales.shape[1], GROUP_SIZE=group_size, BITS=self._num_bits,
            ROWS=rows, COLUMNS=columns, DEPTH=depth, num_stages=2,
        )  # fmt: skip
        return output.sum(0).to(x.dtype) if num_splits > 1 else output[0]


@triton.jit
def _small_float(codes, BITS: tl.constexpr):
    """E2M1 or E4M3. A subnormal is read as if it were normal, and then moved into place."""
    FRACTION: tl.constexpr = BITS // 2 - 1
    BIAS: tl.constexpr = (1 << (BITS - FRACTION - 2)) - 1
    sizes = codes & ((1 << (BITS - 1)) - 1)
    normal = ((sizes << (23 - FRACTION)) + ((127 - BIAS) << 23)).to(tl.float32, bitcast=True)
    values = tl.minimum(normal, normal + normal - 2.0 / (1 << BIAS))
    return tl.where(codes == sizes, values, -values)


@triton.jit(do_not_specialize=["num_pairs", "share"])
def _multiply_packed(
    inputs, words, scales, zeros, biases, order, bounds, output, num_pairs, share,
    EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, WORDS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, split = tl.program_id(0), tl.program_id(2)
    if order is None:
        expert = 0
        pairs = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        is_row = pairs < num_pairs
    else:
        expert, pairs, is_row = find_tile(order, bounds, tile, EXPERTS, EXPERT_BLOCK, ROWS)
        if expert >= EXPERTS:
            return

    PER_WORD: tl.constexpr = 32 // BITS
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_column, depths = columns < OUTPUTS, tl.arange(0, DEPTH)
    sums = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for step in range(split * share, tl.minimum((split + 1) * share, tl.cdiv(INPUTS, DEPTH))):
        depth = step * DEPTH  # a step lies within one group
        is_input = depth + depths < INPUTS
        lefts = inputs + pairs[:, None] // PAIRS_PER_ROW * INPUTS + depth + depths[None, :]
        left = tl.load(lefts, is_row[:, None] & is_input[None, :], 0.0)
        places = (expert * WORDS + (depth + depths[:, None]) // PER_WORD) * OUTPUTS + columns
        packed = tl.load(words + places, is_input[:, None] & is_column, 0)
        codes = (packed >> (depths[:, None] % PER_WORD * BITS)) & ((1 << BITS) - 1)
        group = (expert * GROUPS + depth // GROUP_SIZE) * OUTPUTS + columns
        if zeros is None:
            values = _small_float(codes, BITS)
        else:
            values = (codes - tl.load(zeros + group, is_column, 0).to(tl.int32)).to(tl.float32)
        # Each value is exact in 16 bits, so the scale comes after the product.
        product = tl.dot(left, values.to(left.dtype), input_precision="ieee")
        sums += product * tl.load(scales + group, is_column, 0.0).to(tl.float32)
    if biases is not None:
        bias = tl.load(biases + expert * OUTPUTS + columns, is_column, 0.0).to(tl.float32)
        sums += tl.where(split == 0, bias, 0.0)
    places = output + (split * num_pairs + pairs[:, None]) * OUTPUTS + columns
    tl.store(places, sums.to(output.dtype.element_ty), is_row[:, None] & is_column)
