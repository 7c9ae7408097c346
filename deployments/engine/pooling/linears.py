"""Puts a float32 model's linear layers on the CPU kernels.

torch packs each weight anew for every product, which is a large part of a pass over a few short texts.
"""

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Arena, Format, PackedLinear


class _WideningLinear(PackedLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())  # a model's own code may turn autocast on


def pack_linears(model: nn.Module, spared: nn.Module | None) -> None:
    """In place. It leaves `spared` as it is, and without a compiler the whole model."""
    if (library := load_library()) is None:
        return
    arena = Arena()
    for parent in [module for module in model.modules() if any(module.children())]:
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear and layer is not spared and layer.weight.dtype == torch.float32:
                setattr(
                    parent,
                    name,
                    _WideningLinear(layer.weight.data, layer.bias, Format.FLOAT32, library, arena),
                )
