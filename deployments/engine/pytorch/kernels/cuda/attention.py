"""Causal attention over a paged cache, which it reads in place.

A program takes the queries of one span that share a key-value head, as the rows of one matrix, and folds
the context into a running softmax. Where that gives too few programs to fill a GPU, the context is split
among several, whose results a second kernel merges.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer
from stopline.deployments.engine.pytorch.kernels.cuda.pages import Pages, load_vectors, store_vectors
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE

MIN_SPLIT_TOKENS = 128
_MAX_SPLITS = 64
_MIN_SPLITS = 4  # so that one long context among many short ones does not hold up the step
_MIN_LONG_SPLITS = 8  # most of a graph's long spans are padding
_INTERPRETED_SPLITS = 2
_MAX_PARTIALS = 2**26  # numbers held between the two kernels
_BUSY_PROGRAMS = 2048  # several waves on the largest GPUs, so that the last, partial one costs little
_TILE_BYTES = 2**14  # of keys; with the values and the pipeline's stages, within any GPU's shared memory
_MERGE_TILE_SIZE = 2**12
_NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))


class Spans(NamedTuple):
    """Runs of consecutive tokens of one sequence each.

    A row of `fields` is the first token's row in the step, the number of tokens, the first position, and
    the index in `tables` that the block of position 0 would have. Padding has no tokens, or has one at
    position -1, whose output is zero.
    """

    fields: Tensor  # [spans, 4]
    tables: Tensor
    width: int  # no span has more tokens
    is_long: bool = False  # whether a program should take many rows, to read the context less often


def count_programs(layer: AttentionLayer, query: Tensor) -> int:
    """How many have work in `attend_whole`, if all the tokens are in long spans."""
    return len(query) * layer.num_heads // _Tiles.of(layer, query, is_long=True).rows


def attend_whole(layer: AttentionLayer, pages: Pages, spans: Spans, query: Tensor, output: Tensor) -> None:
    """Fills the spans' rows of `output`, `[tokens, heads, value_size]`."""
    _launch(layer, pages, spans, query, output, None, 1, None)


def attend_split(
    layer: AttentionLayer,
    pages: Pages,
    spans: Spans,
    query: Tensor,
    output: Tensor,
    new: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Like `attend_whole`, for spans that give few programs.

    It stores the `new` keys and values itself, if given. Then each span must be one token, and none may
    read what another stores.
    """
    num_spans, num_heads, size = len(spans.fields), layer.num_heads, layer.value_size
    num_programs, fewest = num_spans * layer.num_kv_heads, _MIN_SPLITS
    if spans.is_long:
        num_programs *= triton.cdiv(spans.width * layer.group_size, _Tiles.of(layer, query, True).rows)
        fewest = _MIN_LONG_SPLITS
    num_tokens = min(num_spans * spans.width, len(query))
    num_splits = min(max(_BUSY_PROGRAMS // num_programs, fewest), _MAX_SPLITS)
    num_splits = max(1, min(num_splits, _MAX_PARTIALS // (num_tokens * num_heads * size)))
    if query.is_cpu:  # the interpreter runs one program at a time
        num_splits = min(num_splits, _INTERPRETED_SPLITS)
    partials = query.new_empty(num_tokens, num_heads, num_splits, size, dtype=torch.float32)
    masses = partials.new_empty(partials.shape[:3])
    _launch(layer, pages, spans, query, partials, masses, num_splits, new)
    splits, columns = 8 if num_splits <= 8 else _MAX_SPLITS, triton.next_power_of_2(size)
    rows = max(1, _MERGE_TILE_SIZE // (splits * columns))
    _merge[(num_spans, triton.cdiv(spans.width * num_heads, rows))](
        partials, masses, spans.fields, output, _find_stride(spans, query), num_splits,
        HEADS=num_heads, VALUE=size, ROWS=rows, SPLITS=splits, COLUMNS=columns,
    )  # fmt: skip


def _find_stride(spans: Spans, query: Tensor) -> int:
    """Partial results have this many rows for each span, or with 0 the step's own, if those are fewer."""
    return spans.width if len(spans.fields) * spans.width < len(query) else 0


class _Tiles(NamedTuple):
    """Powers of two, so a key of 192 or 576 is read as two parts rather than padded."""

    rows: int
    keys: int
    front: int
    back: int
    columns: int  # of values

    @classmethod
    def of(cls, layer: AttentionLayer, query: Tensor, is_long: bool) -> "_Tiles":
        front = max(16, 1 << layer.key_size.bit_length() - 1)
        back = max(16, triton.next_power_of_2(layer.key_size - front)) if layer.key_size > front else 0
        columns = max(16, triton.next_power_of_2(layer.value_size))
        keys = min(max(_TILE_BYTES // (max(front, columns) * query.itemsize), 16), 64)
        rows = 2 * keys if is_long else min(max(triton.next_power_of_2(layer.group_size), 16), 2 * keys)
        return cls(rows, keys, front, back, columns)


def _launch(
    layer: AttentionLayer,
    pages: Pages,
    spans: Spans,
    query: Tensor,
    output: Tensor,
    masses: Tensor | None,
    num_splits: int,
    new: tuple[Tensor, Tensor] | None,
) -> None:
    scoring, group = layer.scoring, layer.group_size
    num_rows, num_keys, front, back, value_columns = _Tiles.of(layer, query, spans.is_long)
    num_parts = triton.cdiv(spans.width * group, num_rows)
    key, value = new or (None, None)
    new_strides = (*new[0].stride()[:2], *new[1].stride()[:2]) if new else (0, 0, 0, 0)
    _attend[(len(spans.fields) * num_parts, layer.num_kv_heads, num_splits)](
        query, key, value, pages.keys, pages.values, pages.scales, layer.sinks, spans.fields, spans.tables,
        output, masses, *query.stride()[:2], *new_strides,
        float(scoring.scale), float(scoring.softcap) if scoring.softcap else None,
        scoring.window or _NO_WINDOW, _find_stride(spans, query), num_parts,
        HEADS=layer.num_kv_heads, GROUP=group, KEY=layer.key_size, VALUE=layer.value_size,
        LATENT=pages.is_latent, CHUNKED=scoring.is_chunked, BLOCK=BLOCK_SIZE, MIN_SPLIT=MIN_SPLIT_TOKENS,
        ROWS=num_rows, KEYS=num_keys, FRONT=front, BACK=back, COLUMNS=value_columns,
        num_warps=8 if num_rows * value_columns >= 2**14 else 4, num_stages=3,
    )  # fmt: skip


@triton.jit
def _first_visible(position, window, CHUNKED: tl.constexpr):
    return position // window * window if CHUNKED else tl.maximum(position - window + 1, 0)


@triton.jit(do_not_specialize=["window", "stride", "num_parts"])
def _attend(
    query, key, value, keys, values, scales, sinks, spans, tables, output, masses,
    query_token, query_head, key_token, key_head, value_token, value_head,
    scale, softcap, window, stride, num_parts,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    LATENT: tl.constexpr, CHUNKED: tl.constexpr, BLOCK: tl.constexpr, MIN_SPLIT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    span, first_row = tl.program_id(0) // num_parts, tl.program_id(0) % num_parts * ROWS
    kv_head, split, num_splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    count = tl.load(spans + span * 4 + 1)
    if first_row >= count * GROUP:
        return
    first_token = tl.load(spans + span * 4).to(tl.int64)
    start = tl.load(spans + span * 4 + 2)
    table = tables + tl.load(spans + span * 4 + 3)

    rows = first_row + tl.arange(0, ROWS)
    offsets, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    is_row = offsets < count

    # What any row sees, and this split's share of it.
    begin = _first_visible(tl.maximum(start + first_row // GROUP, 0), window, CHUNKED)
    end = start + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
    if masses is not None:
        share = tl.maximum((end - begin + num_splits * KEYS - 1) // (num_splits * KEYS) * KEYS, MIN_SPLIT)
        begin += split * share
        end = tl.minimum(end, begin + share)
        first_partial = tl.where(stride > 0, span * stride, first_token)
        targets = ((first_partial + offsets) * (HEADS * GROUP) + heads) * num_splits + split
        if begin >= end:
            tl.store(masses + targets, float("-inf"), is_row)
            return
    else:
        targets = (first_token + offsets) * (HEADS * GROUP) + heads

    if key is not None:  # noqa: SIM102 (the first test is the compiler's)
        if (begin <= start) & (start < end):
            slot = tl.load(table + start // BLOCK).to(tl.int64) * BLOCK + start % BLOCK
            place = slot * HEADS + kv_head + tl.arange(0, 1)[:, None]
            source = key + first_token * key_token + kv_head * key_head
            store_vectors(source, keys, scales, place, 0, KEY, 2 * FRONT if BACK else FRONT)
            if not LATENT:
                source = value + first_token * value_token + kv_head * value_head
                store_vectors(source, values, scales, place, 1, VALUE, COLUMNS)
            tl.debug_barrier()  # other threads of this program read it back

    dtype: tl.constexpr = query.dtype.element_ty
    front, columns = tl.arange(0, FRONT)[None, :], tl.arange(0, COLUMNS)[None, :]
    queries = query + ((first_token + offsets) * query_token + heads * query_head)[:, None]
    query_front = tl.load(queries + front, is_row[:, None] & (front < KEY), 0.0)
    if BACK:
        back = FRONT + tl.arange(0, BACK)[None, :]
        query_back = tl.load(queries + back, is_row[:, None] & (back < KEY), 0.0)

    positions = start + offsets
    firsts = _first_visible(positions, window, CHUNKED)
    # Scores are in base 2. `peak` starts finite, so that a tile in which a row sees nothing makes no NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    sums = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    if sinks is not None:
        # A sink is one more key, with a fixed score and no value.
        has_sink = is_row & (split == 0)
        peak = tl.where(has_sink, tl.load(sinks + heads, is_row, 0.0).to(tl.float32) * _LOG2_E, peak)
        total = tl.where(has_sink, 1.0, total)

    for tile in range(begin, end, KEYS):
        context = tile + tl.arange(0, KEYS)
        is_key = context < end
        blocks = tl.load(table + context // BLOCK, is_key, 0).to(tl.int64)
        places = (blocks * BLOCK + context % BLOCK) * HEADS + kv_head
        key_front = load_vectors(keys + places[:, None] * KEY + front, is_key[:, None] & (front < KEY), dtype)
        scores = tl.dot(query_front, tl.trans(key_front), input_precision="ieee")
        if BACK:
            key_back = load_vectors(
                keys + places[:, None] * KEY + back, is_key[:, None] & (back < KEY), dtype
            )
            scores = tl.dot(query_back, tl.trans(key_back), scores, input_precision="ieee")
        if scales is not None:
            scores *= tl.load(scales + places * 2, is_key, 0.0)[None, :]
        if softcap is None:
            scores *= scale * _LOG2_E
        else:
            tanh = 1.0 - 2.0 / (tl.exp(tl.minimum(scores * (2.0 * scale / softcap), 80.0)) + 1.0)
            scores = tanh * (softcap * _LOG2_E)
        is_visible = (context[None, :] >= firsts[:, None]) & (context[None, :] <= positions[:, None])
        scores = tl.where(is_visible & is_key[None, :], scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        if scales is not None:
            weights *= tl.load(scales + places * 2 + (0 if LATENT else 1), is_key, 0.0)[None, :]
        if LATENT and FRONT == COLUMNS:
            vectors = key_front
        else:
            pointers = values + places[:, None] * (KEY if LATENT else VALUE) + columns
            vectors = load_vectors(pointers, is_key[:, None] & (columns < VALUE), dtype)
        sums = tl.dot(weights.to(dtype), vectors, sums * decay[:, None], input_precision="ieee")

    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    if masses is not None:
        tl.store(masses + targets, tl.where(is_empty, float("-inf"), peak + tl.log2(total)), is_row)
        is_row &= ~is_empty
    means = (sums / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + targets[:, None] * VALUE + columns, means, is_row[:, None] & (columns < VALUE))


@triton.jit(do_not_specialize=["stride", "num_splits"])
def _merge(
    partials, masses, spans, output, stride, num_splits,
    HEADS: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Weighs each split's mean by its mass, which is given as a logarithm. A row is a head of a token."""
    span, first_row = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS
    num_rows = tl.load(spans + span * 4 + 1) * HEADS
    if first_row >= num_rows:
        return
    rows = first_row + tl.arange(0, ROWS)[:, None]
    splits, columns = tl.arange(0, SPLITS)[None, :], tl.arange(0, COLUMNS)[None, :]
    first_token = tl.load(spans + span * 4).to(tl.int64)
    sources = (tl.where(stride > 0, span * stride, first_token) * HEADS + rows) * num_splits + splits
    logs = tl.load(masses + sources, (rows < num_rows) & (splits < num_splits), float("-inf"))
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, 1), -1e30)[:, None])
    is_written = (logs != float("-inf"))[:, :, None] & (columns < VALUE)[:, None, :]
    means = tl.load(partials + sources[:, :, None] * VALUE + columns[:, None, :], is_written, 0.0)
    mean = tl.sum(means * weights[:, :, None], 1) / tl.maximum(tl.sum(weights, 1), 1.0)[:, None]
    targets = output + (first_token * HEADS + rows) * VALUE + columns
    tl.store(targets, mean.to(output.dtype.element_ty), (rows < num_rows) & (columns < VALUE))
