"""A mixture of experts as two grouped products."""

from typing import Any

from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cuda.experts import Routing, multiply, route
from stopline.deployments.model.transformers_compat import activate_experts, find_experts_norm


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The last two are `[tokens, top k]`. An index beyond the module's experts is another rank's."""
    routing = route(top_k_index, module.num_experts)
    inner = _project(module, "gate_up_proj" if module.has_gate else "up_proj", hidden_states, routing)
    outputs = _project(module, "down_proj", activate_experts(module, inner), routing)
    if norm := find_experts_norm(module):
        experts = top_k_index.flatten().clamp_max(module.num_experts - 1)
        outputs = norm(outputs, experts)
    return (outputs.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _project(module: Any, name: str, inputs: Tensor, routing: Routing) -> Tensor:
    matrices, biases = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
    if isinstance(matrices, nn.Module):  # a quantized checkpoint's, still packed
        return matrices(inputs, biases, routing)
    matrices = matrices.mT if module.is_transposed else matrices
    return multiply(inputs.to(matrices.dtype), matrices, biases, routing)
