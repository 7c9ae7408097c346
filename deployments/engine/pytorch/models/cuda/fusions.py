"""Fewer launches for what most models share: norms, rotary positions, sibling projections and experts.

Nothing tells what a norm or a rotary function computes, so a kernel stands in for one only if the two agree
on random input. All stand in only during our steps: the start-up check compares with the model as written.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cuda.layers import rms_norm, rotate
from stopline.deployments.engine.pytorch.layers.cuda import run_experts
from stopline.deployments.engine.pytorch.network.experts import is_experts
from stopline.deployments.model.transformers_compat import read_experts_implementation

# Merely where to look. The result is right even if they turn out to have different inputs.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_ROTARY = "apply_rotary_pos_emb"


class Fusions:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._swaps: list[tuple[dict[str, Any], str, Callable[..., Any]]] = []
        self._merged: list[_Merged] = []
        for module in modules:
            if _has_plain_experts(module):
                self._swaps.append((vars(module), "forward", partial(run_experts, module)))
            elif forward := _fuse_norm(module):
                self._swaps.append((vars(module), "forward", forward))
            for names in _SIBLINGS:
                linears: list[Any] = [getattr(module, name, None) for name in names]
                if _can_merge(linears):
                    self._merged.append(merged := _Merged(linears))
                    for index, linear in enumerate(linears):
                        self._swaps.append((vars(linear), "forward", partial(merged.forward, index)))
        for name in {type(module).__module__ for module in modules}:
            if callable(original := vars(sys.modules[name]).get(_ROTARY)):
                self._swaps.append((vars(sys.modules[name]), _ROTARY, _Rotary(original)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        originals = [space.get(name) for space, name, _ in self._swaps]
        for space, name, replacement in self._swaps:
            space[name] = replacement
        try:
            yield
        finally:
            for (space, name, _), original in zip(self._swaps, originals, strict=True):
                if original is None:
                    del space[name]
                else:
                    space[name] = original
            for merged in self._merged:
                merged.forget()


def _has_plain_experts(module: Any) -> bool:
    """Whether it holds the stacked matrices that transformers' own grouped product would take."""
    return (
        is_experts(module)
        and read_experts_implementation(module) == "grouped_mm"
        and all(
            type(getattr(module, name, None)) is nn.Parameter
            for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        )
    )


def _noise(shape: Sequence[int], like: Tensor, seed: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(like)


def _agree(found: Tensor, expected: Any) -> bool:
    if not isinstance(expected, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    errors = (found.float() - expected.float()).norm(dim=-1)
    return bool((errors <= max(4 * torch.finfo(found.dtype).eps, 1e-5) * expected.float().norm(dim=-1)).all())


def _fuse_norm(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    weights = list(module.parameters())
    if (
        not isinstance(epsilon, float)
        or len(weights) != 1
        or weights[0].ndim != 1
        or "forward" in vars(module)
    ):
        return None
    original, weight = module.forward, weights[0]
    if len(inspect.signature(original).parameters) != 1:
        return None
    # A mean tells it from a layer norm, a slope from a norm by groups, and a faint row shows epsilon.
    probe = (_noise((1, 2, len(weight)), weight, 0) + 1) * torch.linspace(0.2, 2, len(weight)).to(weight)
    probe[0, 1] *= epsilon**0.5

    def forward(offset: float, hidden: Tensor) -> Tensor:
        is_usual = hidden.dtype == weight.dtype and hidden.shape[-1] == len(weight) and hidden.numel()
        return rms_norm(hidden, weight, epsilon, offset) if is_usual else original(hidden)

    try:
        expected = original(probe)
    except (RuntimeError, ValueError, IndexError):  # it wants another shape
        return None
    return next(
        (partial(forward, each) for each in (0.0, 1.0) if _agree(forward(each, probe), expected)), None
    )


class _Rotary:
    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        self._verdicts: dict[tuple[Any, ...], bool] = {}

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if options or [getattr(each, "ndim", 0) for each in arguments] != [4, 4, 3, 3]:
            return self._original(*arguments, **options)
        kind = tuple((each.dtype, each.shape[:-2], each.shape[-1]) for each in arguments)
        if kind not in self._verdicts:
            self._verdicts[kind] = self._try(arguments)
        return rotate(*arguments) if self._verdicts[kind] else self._original(*arguments)

    def _try(self, arguments: Sequence[Tensor]) -> bool:
        query, key, cos, sin = arguments
        if len(query) != 1 or cos.shape != sin.shape or not cos.shape[-1] <= query.shape[-1] == key.shape[-1]:
            return False
        probes = [
            _noise((*each.shape[:-2], 3, each.shape[-1]), each, seed) for seed, each in enumerate(arguments)
        ]
        try:
            expected = self._original(*probes)
        except RuntimeError:  # its dimensions mean something else
            return False
        return all(map(_agree, rotate(*probes), expected))


def _can_merge(linears: Sequence[Any]) -> bool:
    if not all(type(linear) is nn.Linear and "forward" not in vars(linear) for linear in linears):
        return False
    return len({(each.in_features, each.weight.dtype, each.bias is None) for each in linears}) == 1


class _Merged:
    """One product for several layers. Their weights become views of one matrix, which costs no memory."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self._sizes = [linear.out_features for linear in linears]
        self._weight = torch.cat([linear.weight for linear in linears])
        self._bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
        for linear, part in zip(linears, self._weight.split(self._sizes), strict=True):
            linear.weight.data = part
        # The parts are too small for the next merge, and would fill the GPU as torch's cache.
        torch.cuda.empty_cache()
        self.forget()

    def forget(self) -> None:
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def forward(self, index: int, hidden: Tensor) -> Tensor:
        if hidden is not self._input or index not in self._unread:
            outputs = nn.functional.linear(hidden, self._weight, self._bias).split(self._sizes, dim=-1)
            self._input, self._unread = hidden, dict(enumerate(outputs))
        output = self._unread.pop(index)
        if not self._unread:
            self.forget()
        return output
