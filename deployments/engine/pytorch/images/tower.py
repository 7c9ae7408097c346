"""A model without its decoder, which rank 0 alone holds, unsplit, and runs beside the steps."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.engine.pytorch.network.placing import walk_text_modules
from stopline.deployments.engine.pytorch.quantized.tensor import QuantizedTensor
from stopline.deployments.model.transformers_compat import supports_sdpa


def copy_tower(model: Any, kernels: Kernels) -> Any:
    """Before the model is placed. The copy shares nothing with it, so the two can run at once."""
    left_out = [model.get_decoder(), model.get_output_embeddings()]
    left_out += [each for each in model.modules() if _is_for_sound(each)]
    copies: dict[int, Any] = {id(each): None for each in left_out if each is not model}
    pending = [model]
    while pending:
        module = pending.pop()
        pending += [child for child in module.children() if id(child) not in copies]
        for parameter in module.parameters(recurse=False):
            values = parameter.widen() if isinstance(parameter, QuantizedTensor) else parameter.data
            copies[id(parameter)] = nn.Parameter(kernels.keep(values), requires_grad=False)
        for buffer in module.buffers(recurse=False):
            copies[id(buffer)] = kernels.keep(buffer)
    tower = copy.deepcopy(model, copies)
    for part in tower.modules():
        if isinstance(part, PreTrainedModel) and part.config is not tower.config and supports_sdpa(part):
            part.set_attn_implementation("sdpa")  # eager attention over patches takes gigabytes
    return tower


def empty_towers(model: Any, kernels: Kernels) -> None:
    """A model tells its own precision and device by its first parameter, which is often a tower's."""
    in_use = {module for _, module in walk_text_modules(model)}
    nothing = nn.Parameter(torch.empty(0, dtype=kernels.dtype, device=kernels.device), requires_grad=False)
    for module in set(model.modules()) - in_use:
        for name, _ in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, nothing)


def _is_for_sound(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and module.input_modalities in ("audio", ("audio",), ["audio"])
