"""Adapters on transformers' own layers, as forward hooks that are there only during a step that has one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stopline.deployments.engine.lora.layout import strip_prefixes
from stopline.deployments.engine.lora.updates import Target, Update
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.pytorch.network.placing import walk_text_modules
from stopline.deployments.engine.pytorch.runtime.transfer import TransferBuffer
from stopline.deployments.engine.scheduling.batch import NO_STATE, Chunk

_PROBE_TOKENS, _PROBE_LOGITS = 7, 3

Packed = dict[str, tuple[Tensor, Tensor]]  # by path: `[inputs, rank]`, and `[rank, outputs]` with the scale
Hook = Callable[[str, nn.Module, tuple[Tensor, ...], Tensor], None]


class _Rows(NamedTuple):
    """The rows of a layer's input that have an update, with each adapter's together."""

    indices: Tensor
    counts: list[int]


class LayerAdapters:
    """An `Adaptable`, for any `Model` that runs a `Network` eagerly when a chunk has an adapter."""

    def __init__(self, network: Network, forward: Callable[[list[Chunk]], Tensor]) -> None:
        """Every rank calls this, before the first step."""
        self._forward = forward
        self._network = network
        table = network.module.get_input_embeddings()
        self._paths: dict[str, str] = {}
        self._modules: dict[str, Any] = {}
        for path, module in walk_text_modules(network.module):
            is_linear = hasattr(module, "in_features") and not list(module.children())
            # An expert sees only the tokens that chose it.
            if (is_linear or type(module) is nn.Embedding or module is table) and ".experts." not in path:
                self._paths[strip_prefixes(path)], self._modules[strip_prefixes(path)] = path, module
        heights = self._probe()
        self._after_selection = {path for path, seen in heights.items() if seen == {_PROBE_LOGITS}}
        self.targets = {
            path: self._measure(path)
            for path, seen in heights.items()
            if seen in ({_PROBE_TOKENS}, {_PROBE_LOGITS})
        }

    def pack(self, updates: Mapping[str, Update]) -> Packed:
        network, packed = self._network, {}
        for path, (down, up, scale) in updates.items():
            if self.targets[path].is_embedding:
                scale *= float(getattr(self._modules[path], "embed_scale", 1))
            elif (split := network.splits.get(self._paths[path])) and split.kind == "inputs":
                down = split.shard.take(down, 1)
            elif split:
                up = split.shard.take(up, 0)
            first, second = (
                half.T.to(network.device, network.dtype, copy=True, memory_format=torch.contiguous_format)
                for half in (down, up.float() * scale)
            )
            packed[path] = first, second
        return packed

    def forward(self, chunks: list[Chunk], adapters: Sequence[Packed | None]) -> Tensor:
        present = {chunk.adapter: each for chunk, each in zip(chunks, adapters, strict=True) if each}
        with self._hooked(set().union(*present.values()), partial(self._add_updates, chunks, present, {})):
            return self._forward(chunks)

    def _add_updates(
        self,
        chunks: list[Chunk],
        present: dict[str, Packed],
        known_rows: dict[Any, _Rows],
        path: str,
        module: nn.Module,
        inputs: tuple[Tensor, ...],
        output: Tensor,
    ) -> None:
        states, tokens = self._network.states, None
        if states and states.tokens is not None:
            tokens = tuple(states.tokens.ravel().tolist())
        digests = tuple(digest for digest, packed in present.items() if path in packed)
        key = digests, tokens, path in self._after_selection
        if key not in known_rows:
            known_rows[key] = self._find_rows(chunks, *key)
        indices, counts = known_rows[key]
        halves = [present[digest][path] for digest in digests]
        if self.targets[path].is_embedding:
            parts = inputs[0].flatten().index_select(0, indices).split(counts)
            changes = [down[part].mm(up) for part, (down, up) in zip(parts, halves, strict=True)]
        else:
            parts = inputs[0].flatten(0, -2).index_select(0, indices).to(halves[0][0].dtype).split(counts)
            changes = [part.mm(down).mm(up) for part, (down, up) in zip(parts, halves, strict=True)]
        output.view(-1, output.shape[-1]).index_add_(0, indices, torch.cat(changes).to(output.dtype))

    def _find_rows(
        self,
        chunks: list[Chunk],
        digests: tuple[str, ...],
        tokens: tuple[int, ...] | None,
        is_after_selection: bool,
    ) -> _Rows:
        """A layer with state sees some `tokens` at a time, and the head only those that need logits."""
        owners: list[str] = []
        for chunk in chunks:
            owners += [chunk.adapter] * (chunk.num_logits if is_after_selection else len(chunk.token_ids))
        by_digest: dict[str, list[int]] = {digest: [] for digest in digests}
        for row, owner in enumerate([owners[token] for token in tokens] if tokens else owners):
            if owner in by_digest:
                by_digest[owner].append(row)
        indices = [row for rows in by_digest.values() for row in rows]
        counts = [len(rows) for rows in by_digest.values()]
        [[on_device]] = TransferBuffer(self._network.device).upload([np.array(indices, np.int64)])
        return _Rows(on_device, counts)

    def _probe(self) -> dict[str, set[int]]:
        """How many rows each module gets in a step. One that is bypassed, or gets others, takes no update."""
        heights: dict[str, set[int]] = {}

        def note(path: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
            is_plain = len(inputs) == 1 and isinstance(output, Tensor)
            heights.setdefault(path, set()).add(output.shape[:-1].numel() if is_plain else 0)

        state = (NO_STATE, 0) if self._network.states else None
        with self._hooked(self._modules, note):
            self._forward([Chunk([0] * _PROBE_TOKENS, 0, [0], _PROBE_LOGITS, state=state, adapter="-")])
        return heights

    def _measure(self, path: str) -> Target:
        module = self._modules[path]
        if isinstance(module, nn.Embedding):
            return Target(module.embedding_dim, module.num_embeddings, is_embedding=True)
        if (split := self._network.splits.get(self._paths[path])) is None:
            return Target(module.out_features, module.in_features)
        if split.kind == "inputs":
            return Target(module.out_features, split.shard.full_size)
        return Target(split.shard.full_size, module.in_features)

    @contextmanager
    def _hooked(self, paths: Iterable[str], hook: Hook) -> Iterator[None]:
        """A linear layer's comes before the ranks join their parts, and an embedding's after."""
        handles = [
            self._modules[path].register_forward_hook(
                partial(hook, path), prepend=not isinstance(self._modules[path], nn.Embedding)
            )
            for path in paths
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
