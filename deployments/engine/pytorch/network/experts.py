"""Mixtures that run every expert on every token, as Llama 4's does, made to run only the chosen ones.

Their experts then go through transformers' `ExpertsInterface`, and so are split and run like any others.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.runtime.shard import Shard
from stopline.deployments.model.transformers_compat import make_experts

_PARTS = {"router", "experts", "shared_expert"}
_MATRICES = {"gate_up_proj", "down_proj"}
_TRIAL_SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_local_experts": 4, "num_experts_per_tok": 2}


def is_experts(module: nn.Module) -> bool:
    """Whether it runs through transformers' `ExpertsInterface`."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def route_experts(model: Any, implementation: str, share: Callable[[int], Shard]) -> None:
    """`implementation` is one of the interface's, and `share` gives the experts to keep."""
    mixtures = [module for module in model.modules() if _looks_dense(module)]
    for kind in {type(module) for module in mixtures}:
        if _agrees_when_routed(kind, model.config.get_text_config()):
            for module in mixtures:
                if type(module) is kind:
                    _route(module, implementation, share)


def _looks_dense(module: Any) -> bool:
    return (
        {name for name, _ in module.named_children()} == _PARTS
        and {name for name, _ in module.experts.named_parameters()} == _MATRICES
        and not is_experts(module.experts)
    )


@torch.no_grad()
def _agrees_when_routed(kind: type, config: Any) -> bool:
    """The start-up check would run our forward on both of its sides. So a small twin has a trial here."""
    config, generator = copy.deepcopy(config), torch.Generator().manual_seed(0)
    config.update(_TRIAL_SIZES)
    twin = kind(config).float()
    for parameter in twin.parameters():
        parameter.normal_(std=0.3, generator=generator)
    hidden = torch.randn(1, 5, config.hidden_size, generator=generator)
    try:
        expected = twin(hidden)[0]
        _route(twin, "batched_mm", Shard.whole)
        return torch.allclose(twin(hidden)[0], expected, atol=1e-4)
    except (AttributeError, ImportError, RuntimeError, TypeError, ValueError):  # it works in another way
        return False


def _route(mixture: Any, implementation: str, share: Callable[[int], Shard]) -> None:
    dense = mixture.experts
    experts = make_experts(_RoutedExperts, implementation)
    experts.num_experts, experts.act_fn = len(dense.down_proj), dense.act_fn
    for name, parameter in dense.named_parameters():
        kept = share(len(parameter)).take(parameter.data, 0)
        experts.register_parameter(name, nn.Parameter(kept, requires_grad=False))
    mixture.experts, mixture.forward = experts, partial(_run_routed, mixture)


class _RoutedExperts(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()


def _run_routed(mixture: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """A score scales the expert's input, not its output. So each choice is a row of its own, of weight 1."""
    hidden = hidden.reshape(-1, hidden.shape[-1])
    scores, logits = mixture.router(hidden)
    choices = logits.topk(mixture.top_k).indices
    rows = (hidden[:, None] * scores.gather(1, choices)[..., None]).flatten(0, 1)
    outputs = mixture.experts(rows, choices.reshape(-1, 1), rows.new_ones(len(rows), 1))
    return mixture.shared_expert(hidden) + outputs.unflatten(0, choices.shape).sum(1), logits
