"""Low-rank updates to the fused stack's matrices, which each chunk of a step may have its own of."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.batch import Chunk
from stopline.deployments.engine.pytorch.native.bindings import NUM_MATRICES, LowRank, Run, Updates
from stopline.deployments.engine.pytorch.native.linear import Arena, Buffer, PackedLinear, address
from stopline.deployments.engine.pytorch.native.parameters import Parameters
from stopline.deployments.engine.pytorch.weights import Cut
from stopline.deployments.engine.updates import Target, Update

_RUN_ROWS = 24  # at most, so that threads can share a prompt
_MATRICES_AT_ONCE = 3  # queries, keys and values


def list_targets(parameters: Parameters) -> dict[str, Target]:
    blueprint = parameters.blueprint
    table = Target(blueprint.hidden_size, blueprint.vocab_size, is_embedding=True)
    return {blueprint.embedding.removesuffix(".weight"): table} | {
        path: Target(outputs.full_size, inputs.full_size)
        for path, (_, outputs, inputs) in _list_matrices(parameters).items()
    }


class PackedAdapter:
    """This rank's part of some updates. Its memory goes when it does."""

    def __init__(self, parameters: Parameters, updates: Mapping[str, Update]) -> None:
        matrices, arena = _list_matrices(parameters), Arena()
        self.table = (LowRank * (parameters.blueprint.num_layers * NUM_MATRICES + 1))()
        self.max_rank = max(len(update.down) for update in updates.values())
        self.embedding: tuple[Tensor, Tensor] | None = None  # [vocabulary, rank] and [rank, hidden]
        self._halves: list[tuple[Tensor, PackedLinear]] = []
        for path, (down, up, scale) in updates.items():
            if path in matrices:
                place, outputs, inputs = matrices[path]
                down = inputs.take(down, 1).to(torch.float32, copy=True).contiguous()
                up = outputs.take(up, 0).float() * scale
                packed = PackedLinear(up, None, _find_narrowest(up), parameters.library, arena)
                self._halves.append((down, packed))
                self.table[place] = LowRank(address(down), packed.matrix)
            elif parameters.shard.rank == 0:  # the ranks' embeddings are summed
                self.embedding = down.T.to(torch.float32, copy=True), up.T.float() * scale


class StepUpdates:
    """Owns what `struct` points to."""

    def __init__(self, chunks: Sequence[Chunk], adapters: Sequence[PackedAdapter | None]) -> None:
        lengths = [len(chunk.token_ids) for chunk in chunks]
        runs = _find_runs(adapters, lengths)
        logit_runs = _find_runs(adapters, [chunk.num_logits for chunk in chunks])
        max_rank = max(adapter.max_rank for adapter in adapters if adapter)
        self._reduced = Buffer(torch.empty(sum(lengths), _MATRICES_AT_ONCE * max_rank))
        self._embedded = _embed(chunks, adapters)
        self.struct = Updates(
            runs=(Run * len(runs))(*runs),
            num_runs=len(runs),
            max_rank=max_rank,
            reduced=self._reduced.rows,
            logit_runs=(Run * len(logit_runs))(*logit_runs),
            num_logit_runs=len(logit_runs),
            embedded=address(self._embedded),
        )


def _list_matrices(parameters: Parameters) -> dict[str, tuple[int, Cut, Cut]]:
    """Each one's place in an adapter's table, and the outputs and inputs that this rank holds."""
    blueprint = parameters.blueprint
    head = blueprint.num_layers * NUM_MATRICES, parameters.shard.vocabulary, Cut.whole(blueprint.hidden_size)
    return {"lm_head": head} | {
        f"layers.{index}.{name}": (index * NUM_MATRICES + place, *parameters.cuts[name])
        for index in range(blueprint.num_layers)
        for name, place in parameters.places.items()
    }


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


def _find_narrowest(weight: Tensor) -> torch.dtype:
    """That holds it exactly."""
    exact = (dtype for dtype in (torch.bfloat16, torch.float16) if weight.to(dtype).float().equal(weight))
    return next(exact, torch.float32)
