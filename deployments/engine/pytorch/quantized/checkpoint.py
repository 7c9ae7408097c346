"""Presents a quantized checkpoint to the loader as one of floats."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.engine.pytorch.network.checkpoint import Checkpoint, LazyTensor, find_main_dtype
from stopline.deployments.engine.pytorch.network.placing import walk_text_modules
from stopline.deployments.engine.pytorch.quantized.formats import MatrixFinder
from stopline.deployments.engine.pytorch.quantized.kernels import PackingKernels
from stopline.deployments.engine.pytorch.quantized.tensor import QuantizedTensor, WidenedCount
from stopline.deployments.engine.pytorch.runtime.memory import show_bytes
from stopline.deployments.engine.pytorch.runtime.shard import Shard
from stopline.deployments.engine.pytorch.support.scheme import Scheme

logger = logging.getLogger(__name__)


class QuantizedCheckpoint(Checkpoint):
    """Its tensors are those that a checkpoint of floats would have, some of them `QuantizedTensor`."""

    _kernels: PackingKernels

    def __init__(self, scheme: Scheme, tensors: Mapping[str, LazyTensor], skeleton: nn.Module) -> None:
        finder = MatrixFinder(scheme, tensors)
        self._matrices = finder.find()
        self._method = scheme.method
        self._widened = WidenedCount()
        self._quantized: dict[str, LazyTensor] = {}
        dtype = find_main_dtype(finder.rest)
        # GPT-2's layers hold their inputs first. AWQ and GPTQ store them like any other.
        turned = {
            _ending(f"{path}.weight") for path, each in skeleton.named_modules() if isinstance(each, Conv1D)
        }
        for name, (stack, _) in self._matrices.items():
            if scheme.method in ("awq", "gptq") and _ending(name) in turned:
                stack = replace(stack, is_transposed=True)
            read = partial(QuantizedTensor, stack, self._widened, torch.float32, "cpu")
            self._quantized[name] = LazyTensor(torch.Size(stack.tensor_shape), dtype, read)
        super().__init__(finder.rest | self._quantized)
        if unapplied := scheme.list_unapplied():
            logger.warning("Only weights are quantized here: the checkpoint's %s is not applied.", unapplied)

    def adapt(self, kernels: Kernels) -> Kernels:
        self._kernels = PackingKernels(kernels, self._method, self._widened)
        return self._kernels

    def estimate_saving(self, num_ranks: int) -> int:
        savings = (
            self._quantized[name].shape.numel() * (self._kernels.bytes_per_weight - matrix.num_bits / 8)
            for name, matrix in self._matrices.items()
        )
        return int(sum(savings) / num_ranks) if self._kernels.can_pack else 0

    def select(self, share_experts: Callable[[int], Shard]) -> dict[str, LazyTensor]:
        """Other ranks' quantized experts need no zeros in their place, since stacking reads none."""
        return super().select(share_experts) | self._quantized

    def settle(self, model: nn.Module) -> None:
        """Widens the weights that are in no linear layer and no experts, such as a table of embeddings."""
        wide: dict[QuantizedTensor, nn.Parameter] = {}  # so that tied weights stay tied
        for _, module in walk_text_modules(model):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if isinstance(parameter, QuantizedTensor):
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
