"""Recurrent and convolution state: a slot for each sequence.

A step's tokens pass through the model as one long row. A module with state gets them back as sequences,
with those of one length in a batch, and transformers' own cache holding just their states.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.attention import reserve
from stopline.deployments.engine.pytorch.batch import NO_STATE, Chunk, group_states
from stopline.deployments.engine.pytorch.general.observing import Mixer, Observation, put_argument


class StateGroup(NamedTuple):
    rows: Tensor  # [sequences, tokens]
    read: Tensor  # a slot for each sequence
    write: Tensor
    is_fresh: bool = False  # whether all begin here

    def split_tokens(self) -> "list[StateGroup]":
        """The same work, a token at a time."""
        return [
            StateGroup(rows, self.write if index else self.read, self.write)
            for index, rows in enumerate(self.rows.split(1, dim=1))
        ]


class States:
    def __init__(self, seen: Observation, device: torch.device) -> None:
        self.groups: Sequence[StateGroup] | None = None  # of the step that is running
        self.rows: Tensor | None = None  # while a module with state runs, the tokens that it has
        self._cache = seen.cache
        self._device = device
        self._samples = {
            state: self._find(state)[state[2]][0] for mixer in seen.mixers.values() for state in mixer.states
        }
        self._slots: dict[tuple[int, str, int], Tensor] = {}
        for module, mixer in seen.mixers.items():
            module.forward = partial(self._run, module.forward, mixer)

    @property
    def slot_bytes(self) -> int:
        return sum(sample.nbytes for sample in self._samples.values())

    def allocate(self, num_slots: int) -> None:
        """One more at the end stays zero, and is what `NO_STATE` reads."""
        self._slots = {
            state: reserve((num_slots + 1, *sample.shape), sample.dtype, self._device)
            for state, sample in self._samples.items()
        }

    def group(self, chunks: Sequence[Chunk]) -> list[StateGroup]:
        groups = []
        for length, members in group_states(chunks).items():
            first, read, write = torch.tensor(members, device=self._device).T
            rows = first[:, None] + torch.arange(length, device=self._device)
            groups.append(StateGroup(rows, read, write, all(slot == NO_STATE for _, slot, _ in members)))
        return groups

    def _find(self, state: tuple[int, str, int]) -> dict[int, Tensor]:
        return getattr(self._cache.layers[state[0]], state[1])

    def _run(self, forward: Callable[..., Any], mixer: Mixer, *arguments: Any, **keywords: Any) -> Any:
        if self.groups is None:
            return forward(*arguments, **keywords)
        groups = [
            part
            for group in self.groups
            for part in (group.split_tokens() if mixer.restarts and not group.is_fresh else [group])
        ]
        num_tokens = sum(group.rows.numel() for group in groups)
        outputs = []
        for rows, read, write, _ in groups:
            self.rows = rows
            for state in mixer.states:
                self._find(state)[state[2]] = self._slots[state][read]
            ours = _take_rows((arguments, keywords), rows, num_tokens)
            own_arguments, own_keywords = put_argument(mixer.cache_argument, self._cache, *ours)
            outputs.append(forward(*own_arguments, **own_keywords))
            for state in mixer.states:
                self._slots[state][write] = self._find(state).pop(state[2])
        self.rows = None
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
