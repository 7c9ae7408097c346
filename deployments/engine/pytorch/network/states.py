"""Recurrent and convolution state: a slot for each sequence.

A step's tokens pass through the model as one long row. A module with state gets them back as sequences,
with those of one length in a batch, and transformers' own cache holding just their states.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.network.observing import Mixer, Observation, put_argument
from stopline.deployments.engine.pytorch.runtime.memory import reserve
from stopline.deployments.engine.scheduling.batch import NO_STATE, Chunk

# A mixer that restarts is called once for each token of a resumed chunk. This bounds a step's time.
_MAX_RESUMED_TOKENS = 128
# A scan pads each sequence to its own chunk size, and its memory goes by that. These bound one call's.
_SCAN_TOKENS = 256
_MAX_CALL_TOKENS = 2048


class StateGroup(NamedTuple):
    rows: Tensor  # [sequences, tokens]
    read: Tensor  # a slot for each sequence
    write: Tensor
    tokens: np.ndarray  # `rows`, on the host
    is_fresh: bool = False  # whether all begin here

    def split_sequences(self) -> "list[StateGroup]":
        """The same work, in calls of bounded memory."""
        num_sequences, length = self.rows.shape
        if length == 1:  # no scan
            return [self]
        count = max(1, _MAX_CALL_TOKENS // _SCAN_TOKENS // -(-length // _SCAN_TOKENS))
        parts = (slice(first, first + count) for first in range(0, num_sequences, count))
        return [
            StateGroup(self.rows[part], self.read[part], self.write[part], self.tokens[part], self.is_fresh)
            for part in parts
        ]


def _split_tokens(groups: Sequence[StateGroup]) -> list[StateGroup]:
    """The same work, with the next token of every sequence in each call."""
    calls = []
    for index in range(max((group.rows.shape[1] for group in groups), default=0)):
        left = [group for group in groups if index < group.rows.shape[1]]
        rows = torch.cat([group.rows[:, index, None] for group in left])
        write = torch.cat([group.write for group in left])
        read = write if index else torch.cat([group.read for group in left])
        tokens = np.concatenate([group.tokens[:, index, None] for group in left])
        calls.append(StateGroup(rows, read, write, tokens))
    return calls


def group_states(arrays: Sequence[np.ndarray], tensors: Sequence[Tensor]) -> list[StateGroup]:
    """From the arrays of `States.lay_out`, and their copies on the device."""
    return [
        StateGroup(tensors[i], tensors[i + 1], tensors[i + 2], arrays[i], all(arrays[i + 1] == NO_STATE))
        for i in range(0, len(arrays), 3)
    ]


class States:
    def __init__(self, seen: Observation, device: torch.device) -> None:
        self.tokens: np.ndarray | None = None  # while a module with state runs, its rows in the step
        self._kinds = {mixer.restarts for mixer in seen.mixers.values()}
        self.max_resumed_tokens = _MAX_RESUMED_TOKENS if any(self._kinds) else None
        self._calls: dict[bool, list[StateGroup]] = {}  # in the running step, by whether a mixer restarts
        self._cache = seen.cache
        self._device = device
        self._samples = {
            state: self._find(state)[state[2]][0] for mixer in seen.mixers.values() for state in mixer.states
        }
        self._spare_slot = 0
        self._slots: dict[tuple[int, str, int], Tensor] = {}
        for module, mixer in seen.mixers.items():
            module.forward = partial(self._run, module.forward, mixer)

    @property
    def slot_bytes(self) -> int:
        return sum(sample.nbytes for sample in self._samples.values())

    def allocate(self, num_slots: int) -> None:
        """Two more follow them: one that padding writes, and the zeros that `NO_STATE` reads."""
        self._spare_slot = num_slots
        self._slots = {
            state: reserve((num_slots + 2, *sample.shape), sample.dtype, self._device)
            for state, sample in self._samples.items()
        }

    def lay_out(self, chunks: Sequence[Chunk], num_tokens: int) -> list[np.ndarray]:
        """For the chunks of each length: their rows, the slots that they read, and those that they write."""
        by_length: dict[int, list[tuple[int, int, int]]] = {}
        row = 0
        for chunk in chunks:
            assert chunk.state is not None
            by_length.setdefault(len(chunk.token_ids), []).append((row, *chunk.state))
            row += len(chunk.token_ids)
        for padding in range(row, num_tokens):
            by_length.setdefault(1, []).append((padding, NO_STATE, self._spare_slot))
        arrays = []
        for length, members in by_length.items():
            first, read, write = np.array(members, np.int64).T
            arrays += [first[:, None] + np.arange(length), read, write]
        return arrays

    def begin(self, groups: Sequence[StateGroup] | None) -> None:
        """With None, the modules run as they were written."""
        self._calls = {}
        if groups is None:
            return
        for restarts in self._kinds:
            whole = [group for group in groups if group.is_fresh or not restarts]
            resumed = [group for group in groups if restarts and not group.is_fresh]
            self._calls[restarts] = [part for group in whole for part in group.split_sequences()]
            self._calls[restarts] += _split_tokens(resumed)

    def _find(self, state: tuple[int, str, int]) -> dict[int, Tensor]:
        return getattr(self._cache.layers[state[0]], state[1])

    def _run(self, forward: Callable[..., Any], mixer: Mixer, *arguments: Any, **keywords: Any) -> Any:
        if not (groups := self._calls.get(mixer.restarts)):
            return forward(*arguments, **keywords)
        num_tokens = sum(group.rows.numel() for group in groups)
        outputs = []
        for rows, read, write, tokens, _ in groups:
            self.tokens = tokens
            for state in mixer.states:
                self._find(state)[state[2]] = self._slots[state][read]
            ours = _take_rows((arguments, keywords), rows, num_tokens)
            own_arguments, own_keywords = put_argument(mixer.cache_argument, self._cache, *ours)
            outputs.append(forward(*own_arguments, **own_keywords))
            for state in mixer.states:
                self._slots[state][write] = self._find(state).pop(state[2])
        self.tokens = None
        return _join_rows(outputs, groups, num_tokens)


def _take_rows(value: Any, rows: Tensor, num_tokens: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_take_rows(each, rows, num_tokens) for each in value)
    if isinstance(value, dict):
        return {name: _take_rows(each, rows, num_tokens) for name, each in value.items()}
    return value[0, rows] if isinstance(value, Tensor) and value.shape[:2] == (1, num_tokens) else value


def _join_rows(parts: Sequence[Any], groups: Sequence[StateGroup], num_tokens: int) -> Any:
    if isinstance(parts[0], tuple):
        return tuple(_join_rows(each, groups, num_tokens) for each in zip(*parts, strict=True))
    if not isinstance(parts[0], Tensor):
        return parts[0]
    whole = parts[0].new_empty(1, num_tokens, *parts[0].shape[2:])
    for part, group in zip(parts, groups, strict=True):
        whole[0, group.rows] = part
    return whole
