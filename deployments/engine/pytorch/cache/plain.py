"""A paged KV cache on torch's own operators."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import Attend, AttentionLayer, Scoring
from stopline.deployments.engine.pytorch.runtime.memory import reserve
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity, Chunk

_SPAN_TOKENS = 512
# These bound the memory of one call, which a GPU must find beside a cache that nearly fills it.
_CALL_SLOTS = 2**16  # keys gathered, unless one span's context is longer
_CALL_SCORES = 2**23  # pairs of a query and a key


class _Span(NamedTuple):
    """Up to `_SPAN_TOKENS` tokens of one chunk."""

    row: int
    start: int
    blocks: list[int]
    runs: list[tuple[int, int]]  # the positions of those that it sees to their end


class _Group(NamedTuple):
    """Spans of one length whose contexts are alike in length, padded to attend in one call."""

    rows: Tensor  # [spans, tokens]
    slots: Tensor  # [spans, context]
    visible: Tensor  # [spans, 1, tokens, context]


class TorchCache:
    """Works on any device, by gathering each sequence's visible keys and values."""

    def __init__(
        self, layers: Sequence[AttentionLayer], capacity: Capacity, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._layers = layers
        self._device = device
        # A slot holds each head's key and then its value.
        self._slots = [
            reserve(
                (capacity.count(layer.window) * BLOCK_SIZE, layer.num_kv_heads, _width(layer)), dtype, device
            )
            for layer in layers
        ]

    @staticmethod
    def block_bytes(layer: AttentionLayer, dtype: torch.dtype) -> int:
        return BLOCK_SIZE * layer.num_kv_heads * _width(layer) * dtype.itemsize

    def view_blocks(self, index: int) -> list[Tensor]:
        """A layer's tensors, each as `[blocks, heads, ...]`."""
        return [self._slots[index].unflatten(0, (-1, BLOCK_SIZE)).transpose(1, 2)]

    def begin_step(self, chunks: Sequence[Chunk]) -> Attend:
        """A function that stores a layer's keys and values for these chunks, and attends."""
        plans: dict[tuple[int | None, bool, bool], tuple[Tensor, list[_Group]]] = {}

        def attend(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            layer, slots = self._layers[index], self._slots[index]
            if (kind := (layer.window, layer.scoring.is_chunked, layer.scoring.sees_runs)) not in plans:
                new_slots = torch.tensor(_list_new_slots(chunks, layer.window), device=self._device)
                plans[kind] = new_slots, _group_spans(chunks, layer.scoring, self._device)
            new_slots, groups = plans[kind]
            new = key if layer.is_latent else torch.cat((key, value), dim=-1)
            if new.itemsize > slots.itemsize:
                new = new.clamp(torch.finfo(slots.dtype).min, torch.finfo(slots.dtype).max)
            slots[new_slots] = new.to(slots.dtype)
            output = query.new_empty(*query.shape[:2], layer.value_size)
            for rows, context, visible in groups:
                held = slots[context].to(query.dtype)
                keys = held[..., : layer.key_size]
                values = held[..., : layer.value_size] if layer.is_latent else held[..., layer.key_size :]
                output[rows] = _attend(query[rows], keys, values, visible, layer)
            return output

        return attend


def _width(layer: AttentionLayer) -> int:
    return layer.key_size + (0 if layer.is_latent else layer.value_size)


def _list_new_slots(chunks: Sequence[Chunk], window: int | None) -> list[int]:
    return [
        chunk.table(window)[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        for chunk in chunks
        for position in range(chunk.start, chunk.start + len(chunk.token_ids))
    ]


def _group_spans(chunks: Sequence[Chunk], scoring: Scoring, device: torch.device) -> list[_Group]:
    window = scoring.window
    alike: dict[tuple[int, int], list[_Span]] = defaultdict(list)
    row = 0
    for chunk in chunks:
        context = _measure_context(chunk.start + len(chunk.token_ids), window)
        step = max(1, min(_SPAN_TOKENS, _CALL_SCORES // context))
        images = chunk.image_rows if scoring.sees_runs else ()
        runs = [(chunk.start + first, chunk.start + end) for image in images for first, end in image.runs]
        for offset in range(0, len(chunk.token_ids), step):
            length = min(step, len(chunk.token_ids) - offset)
            start = chunk.start + offset
            alike[length, (start + length).bit_length()].append(_Span(row, start, chunk.table(window), runs))
            row += length
    groups = []
    for (length, _), spans in alike.items():
        context = _measure_context(max(span.start for span in spans) + length, window)
        count = max(1, min(_CALL_SLOTS, _CALL_SCORES // length) // context)
        for first in range(0, len(spans), count):
            group = _pad_spans(spans[first : first + count], length, scoring)
            groups.append(_Group(*(tensor.to(device) for tensor in group)))
    return groups


def _measure_context(end: int, window: int | None) -> int:
    """The most keys that a span which ends here can see."""
    return end if window is None else min(end, window + _SPAN_TOKENS)


def _pad_spans(spans: list[_Span], length: int, scoring: Scoring) -> _Group:
    rows = torch.tensor([[span.row] for span in spans]) + torch.arange(length)
    positions = torch.tensor([[span.start] for span in spans]) + torch.arange(length)
    latest = positions.clone()
    for own, span in zip(latest, spans, strict=True):
        for start, end in span.runs:
            own[(own >= start) & (own < end)] = end - 1
    last = latest[:, -1:]
    reach = scoring.window or int(last.max()) + 1
    earliest = positions // reach * reach if scoring.is_chunked else (positions - reach + 1).clamp_min(0)
    first = earliest[:, :1]
    context = first + torch.arange(int((last - first).max()) + 1)
    visible = (context[:, None, :] >= earliest[:, :, None]) & (context[:, None, :] <= latest[:, :, None])
    # Padding repeats the span's last slot: any other might hold a NaN, which no mask hides.
    context = context.minimum(last)
    width = max(len(span.blocks) for span in spans)
    blocks = torch.tensor([span.blocks + [0] * (width - len(span.blocks)) for span in spans])
    slots = blocks.gather(1, context // BLOCK_SIZE) * BLOCK_SIZE + context % BLOCK_SIZE
    return _Group(rows, slots, visible[:, None])


def _attend(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, layer: AttentionLayer) -> Tensor:
    """`[spans, tokens, heads, size]` in and out."""
    scoring = layer.scoring
    num_spans, num_tokens, num_heads, head_size = query.shape
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    # Heads that share a key-value head become more of its queries, so that no key is repeated.
    query = query.transpose(1, 2).reshape(num_spans, keys.shape[1], -1, head_size)
    visible = visible.repeat(1, 1, num_heads // keys.shape[1], 1)
    if scoring.softcap is None and layer.sinks is None:
        output = F.scaled_dot_product_attention(query, keys, values, visible, scale=scoring.scale)
    else:
        scores = (query @ keys.mT).float() * scoring.scale
        if scoring.softcap is not None:
            scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
        total = scores.masked_fill_(~visible, -math.inf).logsumexp(-1, keepdim=True)
        if layer.sinks is not None:
            total = total.logaddexp(layer.sinks.repeat_interleave(num_tokens).view(layer.num_kv_heads, -1, 1))
        output = scores.sub_(total).exp_().to(values.dtype) @ values
    return output.reshape(num_spans, num_heads, num_tokens, -1).transpose(1, 2)
