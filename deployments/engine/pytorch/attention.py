"""The paged KV cache, and attention over it for transformers' layers."""

import math
import mmap
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from stopline.deployments.engine.pytorch.batch import Chunk

BLOCK_SIZE = 16
_SPAN_TOKENS = 512
# These bound the memory of one call, which a GPU must find beside a cache that nearly fills it.
_CALL_SLOTS = 2**16  # keys gathered, unless one span's context is longer
_CALL_SCORES = 2**23  # pairs of a query and a key


class Scoring(NamedTuple):
    """How one layer's queries score keys."""

    scale: float
    window: int | None
    softcap: float | None


# (layer, queries, keys, values, scoring) -> outputs. Tensors are `[tokens, heads, head_size]`.
Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]


class Cache(Protocol):
    def begin_step(self, chunks: Sequence[Chunk]) -> Attend:
        """A function that stores a layer's keys and values for these chunks, and attends."""


def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """Our side of transformers' attention interface. A step's tokens come as one long sequence."""
    scale = options.get("scaling")
    if scale is None:  # GPT-2 before transformers 5
        scale = query.shape[-1] ** -0.5 if module.scale_attn_weights else 1.0
        scale /= module.layer_idx + 1 if module.scale_attn_by_inverse_layer_idx else 1
    scoring = Scoring(scale, options.get("sliding_window"), options.get("softcap"))
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend(module.layer_idx, query, key, value, scoring)[None], None


def reserve(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros in main memory, which take up none until they are written."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


class _Span(NamedTuple):
    """Up to `_SPAN_TOKENS` tokens of one chunk."""

    row: int
    start: int
    blocks: list[int]


class _Group(NamedTuple):
    """Spans of one length whose contexts are alike in length, padded to attend in one call."""

    rows: Tensor  # [spans, tokens]
    slots: Tensor  # [spans, context]
    visible: Tensor  # [spans, 1, tokens, context]


class TorchCache:
    """Works on any device, by gathering each sequence's visible keys and values."""

    def __init__(
        self,
        num_layers: int,
        num_blocks: int,
        heads: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        shape = (num_layers, 2, num_blocks * BLOCK_SIZE, *heads)
        on_cpu = device.type == "cpu"
        self._slots = reserve(shape, dtype) if on_cpu else torch.empty(shape, dtype=dtype, device=device)

    def begin_step(self, chunks: Sequence[Chunk]) -> Attend:
        device = self._slots.device
        new_slots = torch.tensor(
            [
                chunk.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                for chunk in chunks
                for position in range(chunk.start, chunk.start + len(chunk.token_ids))
            ],
            device=device,
        )
        groups_by_window: dict[int | None, list[_Group]] = {}

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            keys, values = self._slots[layer]
            keys[new_slots], values[new_slots] = key, value
            if scoring.window not in groups_by_window:
                groups_by_window[scoring.window] = _group_spans(chunks, scoring.window, device)
            output = query.new_empty(query.shape)
            for rows, slots, visible in groups_by_window[scoring.window]:
                output[rows] = _attend(query[rows], keys[slots], values[slots], visible, scoring)
            return output

        return attend


def _group_spans(chunks: Sequence[Chunk], window: int | None, device: torch.device) -> list[_Group]:
    alike: dict[tuple[int, int], list[_Span]] = defaultdict(list)
    row = 0
    for chunk in chunks:
        context = _measure_context(chunk.start + len(chunk.token_ids), window)
        step = max(1, min(_SPAN_TOKENS, _CALL_SCORES // context))
        for offset in range(0, len(chunk.token_ids), step):
            length = min(step, len(chunk.token_ids) - offset)
            start = chunk.start + offset
            alike[length, (start + length).bit_length()].append(_Span(row, start, chunk.blocks))
            row += length
    groups = []
    for (length, _), spans in alike.items():
        context = _measure_context(max(span.start for span in spans) + length, window)
        count = max(1, min(_CALL_SLOTS, _CALL_SCORES // length) // context)
        for first in range(0, len(spans), count):
            group = _pad_spans(spans[first : first + count], length, window)
            groups.append(_Group(*(tensor.to(device) for tensor in group)))
    return groups


def _measure_context(end: int, window: int | None) -> int:
    """The most keys that a span which ends here can see."""
    return end if window is None else min(end, window + _SPAN_TOKENS)


def _pad_spans(spans: list[_Span], length: int, window: int | None) -> _Group:
    rows = torch.tensor([[span.row] for span in spans]) + torch.arange(length)
    positions = torch.tensor([[span.start] for span in spans]) + torch.arange(length)
    last = positions[:, -1:]
    reach = window or int(last.max()) + 1
    first = (positions[:, :1] - reach + 1).clamp_min(0)
    context = first + torch.arange(int((last - first).max()) + 1)
    distance = positions[:, :, None] - context[:, None, :]
    # Padding repeats the span's last slot: any other might hold a NaN, which no mask hides.
    context = context.minimum(last)
    width = max(len(span.blocks) for span in spans)
    blocks = torch.tensor([span.blocks + [0] * (width - len(span.blocks)) for span in spans])
    slots = blocks.gather(1, context // BLOCK_SIZE) * BLOCK_SIZE + context % BLOCK_SIZE
    return _Group(rows, slots, ((distance >= 0) & (distance < reach))[:, None])


def _attend(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """`[spans, tokens, heads, head_size]` in and out."""
    num_spans, num_tokens, num_heads, head_size = query.shape
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    # Heads that share a key-value head become more of its queries, so that no key is repeated.
    query = query.transpose(1, 2).reshape(num_spans, keys.shape[1], -1, head_size)
    visible = visible.repeat(1, 1, num_heads // keys.shape[1], 1)
    if scoring.softcap is None:
        output = F.scaled_dot_product_attention(query, keys, values, visible, scale=scoring.scale)
    else:
        scores = torch.tanh(query @ keys.mT * (scoring.scale / scoring.softcap)) * scoring.softcap
        weights = scores.masked_fill_(~visible, -math.inf).softmax(-1, dtype=torch.float32)
        output = weights.to(values.dtype) @ values
    return output.reshape(num_spans, num_heads, num_tokens, head_size).transpose(1, 2)
