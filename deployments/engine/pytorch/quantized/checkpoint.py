"""Presents a quantized checkpoint to the general model as one of floats."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stopline.deployments.engine.pytorch.general.kernels import Kernels
from stopline.deployments.engine.pytorch.general.placing import walk_text_modules
from stopline.deployments.engine.pytorch.general.tensors import Checkpoint, Stored, find_main_dtype
from stopline.deployments.engine.pytorch.memory import show_bytes
from stopline.deployments.engine.pytorch.quantized.deferred import Deferred, Tally
from stopline.deployments.engine.pytorch.quantized.formats import Finder
from stopline.deployments.engine.pytorch.quantized.kernels import PackingKernels
from stopline.deployments.engine.pytorch.quantized.scheme import Scheme
from stopline.deployments.engine.pytorch.weights import Cut

logger = logging.getLogger(__name__)


class QuantizedCheckpoint(Checkpoint):
    """Its tensors are those that a checkpoint of floats would have. The quantized ones are `Deferred`."""

    _kernels: PackingKernels

    def __init__(self, scheme: Scheme, tensors: Mapping[str, Stored], skeleton: nn.Module) -> None:
        finder = Finder(scheme, tensors)
        self._matrices = finder.find()
        self._method = scheme.method
        self._tally = Tally()
        self._deferred: dict[str, Stored] = {}
        dtype = find_main_dtype(finder.rest)
        # GPT-2's layers hold their inputs first. AWQ and GPTQ store them like any other.
        turned = {
            _ending(f"{path}.weight") for path, each in skeleton.named_modules() if isinstance(each, Conv1D)
        }
        for name, (stack, _) in self._matrices.items():
            if scheme.method in ("awq", "gptq") and _ending(name) in turned:
                stack = replace(stack, is_transposed=True)
            read = partial(Deferred, stack, self._tally, torch.float32, "cpu")
            self._deferred[name] = Stored(torch.Size(stack.tensor_shape), dtype, read)
        super().__init__(finder.rest | self._deferred)
        if unapplied := scheme.list_unapplied():
            logger.warning("Only weights are quantized here: the checkpoint's %s is not applied.", unapplied)

    def adapt(self, kernels: Kernels) -> Kernels:
        self._kernels = PackingKernels(kernels, self._method, self._tally)
        return cast(Kernels, self._kernels)

    def estimate_saving(self, num_ranks: int) -> int:
        savings = (
            self._deferred[name].shape.numel() * (self._kernels.bytes_per_weight - matrix.num_bits / 8)
            for name, matrix in self._matrices.items()
        )
        return int(sum(savings) / num_ranks) if self._kernels.can_pack else 0

    def select(self, share_experts: Callable[[int], Cut]) -> dict[str, Stored]:
        """Other ranks' quantized experts need no zeros in their place, since stacking reads none."""
        return super().select(share_experts) | self._deferred

    def settle(self, model: nn.Module) -> None:
        """Widens the weights that are in no linear layer and no experts, such as a table of embeddings."""
        wide: dict[Deferred, nn.Parameter] = {}  # so that tied weights stay tied
        for _, module in walk_text_modules(model):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if isinstance(parameter, Deferred):
                    if parameter not in wide:
                        wide[parameter] = nn.Parameter(parameter.widen(), requires_grad=False)
                    module.register_parameter(name, wide[parameter])

    def count_saving(self) -> int:
        if size := self._kernels.widened_bytes:
            message = "A rank's %s weights that have no kernel here were widened to %s."
            logger.warning(message, self._method, show_bytes(size))
        return self._kernels.saved_bytes


def _ending(name: str) -> str:
    """Checkpoints differ in the prefixes of their names."""
    return ".".join(name.split(".")[-3:])
