"""A mixture's experts on CPU: a linear layer for each of their matrices, run on rows sorted by expert."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cpu.experts import ExpertMatrices
from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.model.transformers_compat import activate_experts, find_experts_norm


class ExpertLinears(nn.ModuleList):
    def __init__(self, linears: Sequence[nn.Module], kernels: Kernels) -> None:
        super().__init__(linears)
        parts = [kernels.list_matrices(linear) for linear in linears]
        is_native = ExpertMatrices.are_alike(parts)
        self.matrices = ExpertMatrices(parts, kernels.library) if kernels.library and is_native else None

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        if self.matrices:
            return self.matrices.multiply(rows, counts)
        parts = zip(self, rows.split(counts), counts, strict=True)
        return torch.cat([linear(part) for linear, part, count in parts if count])


def unstack_experts(module: Any, kernels: Kernels) -> None:
    """Replaces its two stacks of weights by `ups` and `downs`."""
    for side, name in (("ups", "gate_up_proj" if module.has_gate else "up_proj"), ("downs", "down_proj")):
        weights = getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
        pairs = zip(weights.mT if module.is_transposed else weights, biases, strict=True)
        module.add_module(side, ExpertLinears([kernels.linear(*pair) for pair in pairs], kernels))
        delattr(module, name)


def run_experts(module: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """`choices` and `weights` are `[tokens, top k]`. Choices beyond the module's experts are other ranks'."""
    experts, order = choices.flatten().sort(stable=True)
    counts = experts.bincount(minlength=module.num_experts).tolist()[: module.num_experts]
    experts, order = experts[: sum(counts)], order[: sum(counts)]
    if not len(order):
        return torch.zeros_like(hidden)
    tokens = order // choices.shape[1]
    outputs = module.downs(activate_experts(module, module.ups(hidden[tokens], counts)), counts)
    if norm := find_experts_norm(module):
        outputs = norm(outputs, experts)
    return torch.zeros_like(hidden).index_add_(0, tokens, outputs * weights.flatten()[order, None])
