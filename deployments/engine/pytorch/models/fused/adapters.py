"""Low-rank updates to the fused stack's matrices, which each chunk of a step may have its own of."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from stopline.deployments.engine.lora.layout import strip_prefixes
from stopline.deployments.engine.lora.updates import Target, Update
from stopline.deployments.engine.pytorch.kernels.cpu.bindings import LowRank, Run, Updates
from stopline.deployments.engine.pytorch.kernels.cpu.linear import (
    Arena,
    Format,
    PackedLinear,
    RowBuffer,
    address,
)
from stopline.deployments.engine.pytorch.models.fused.stack import FusedStack
from stopline.deployments.engine.pytorch.runtime.memory import narrow
from stopline.deployments.engine.scheduling.batch import Chunk

_RUN_ROWS = 24  # at most, so that threads can share a prompt
_MATRICES_AT_ONCE = 3  # queries, keys and values


class PackedAdapter:
    """This rank's part of some updates. Its memory goes when it does."""

    def __init__(self, stack: FusedStack, updates: Mapping[str, Update]) -> None:
        projections, arena = stack.decoder.projections, Arena()
        self.table = (LowRank * (max(projections) + 1))()
        self.max_rank = max(len(update.down) for update in updates.values())
        self.embedding: tuple[Tensor, Tensor] | None = None  # [vocabulary, rank] and [rank, hidden]
        self._halves: list[tuple[Tensor, PackedLinear]] = []
        for place, (path, _, outputs, inputs) in projections.items():
            if update := updates.get(strip_prefixes(path)):
                down = inputs.take(update.down, 1).to(torch.float32, copy=True).contiguous()
                up = outputs.take(update.up, 0).float() * update.scale
                packed = PackedLinear(up, None, Format.of(narrow(up).dtype), stack.library, arena)
                self._halves.append((down, packed))
                self.table[place] = LowRank(address(down), packed.matrix)
        update = updates.get(strip_prefixes(stack.decoder.table_path))
        if update and stack.ranks.rank == 0:
            self.embedding = update.down.T.to(torch.float32, copy=True), update.up.T.float() * update.scale


class FusedAdapters:
    """An `Adaptable`."""

    def __init__(self, stack: FusedStack) -> None:
        decoder = stack.decoder
        table = decoder.module.get_input_embeddings()
        rows = Target(table.embedding_dim, table.num_embeddings, is_embedding=True)
        self.targets = {strip_prefixes(decoder.table_path): rows} | {
            strip_prefixes(path): Target(outputs.full_size, inputs.full_size)
            for path, _, outputs, inputs in decoder.projections.values()
        }
        self._stack = stack

    def pack(self, updates: Mapping[str, Update]) -> PackedAdapter:
        return PackedAdapter(self._stack, updates)

    def forward(self, chunks: list[Chunk], adapters: Sequence[PackedAdapter | None]) -> Tensor:
        """Each adapter's chunks go side by side, so that its weights are read once for them all."""
        order = sorted(range(len(chunks)), key=lambda index: chunks[index].adapter)
        grouped = [chunks[index] for index in order]
        logits = self._run(grouped, [adapters[index] for index in order])
        if order == sorted(order):
            return logits
        parts = dict(zip(order, logits.split([chunk.num_logits for chunk in grouped]), strict=True))
        return torch.cat([parts[index] for index in range(len(chunks))])

    def _run(self, chunks: Sequence[Chunk], adapters: Sequence[PackedAdapter | None]) -> Tensor:
        lengths = [len(chunk.token_ids) for chunk in chunks]
        runs = _find_runs(adapters, lengths)
        logit_runs = _find_runs(adapters, [chunk.num_logits for chunk in chunks])
        max_rank = max(adapter.max_rank for adapter in adapters if adapter)
        reduced = RowBuffer(torch.empty(sum(lengths), _MATRICES_AT_ONCE * max_rank))
        updates = Updates(
            runs=(Run * len(runs))(*runs),
            num_runs=len(runs),
            max_rank=max_rank,
            reduced=reduced.rows,
            logit_runs=(Run * len(logit_runs))(*logit_runs),
            num_logit_runs=len(logit_runs),
        )
        return self._stack.forward(chunks, updates, _embed(chunks, adapters))


def _find_runs(adapters: Iterable[PackedAdapter | None], heights: Iterable[int]) -> list[Run]:
    runs: list[Run] = []
    end = 0
    for adapter, neighbours in groupby(zip(adapters, heights, strict=True), key=lambda each: each[0]):
        start, end = end, end + sum(height for _, height in neighbours)
        if adapter:
            firsts = range(start, end, _RUN_ROWS)
            runs += (Run(adapter.table, first, min(_RUN_ROWS, end - first)) for first in firsts)
    return runs


def _embed(chunks: Sequence[Chunk], adapters: Sequence[PackedAdapter | None]) -> Tensor | None:
    """What to add to each token's embedding."""
    halves = [adapter.embedding if adapter else None for adapter in adapters]
    if (first := next(filter(None, halves), None)) is None:
        return None
    return torch.cat(
        [
            each[0][chunk.token_ids] @ each[1]
            if each
            else torch.zeros(len(chunk.token_ids), first[1].shape[1])
            for chunk, each in zip(chunks, halves, strict=True)
        ]
    )
