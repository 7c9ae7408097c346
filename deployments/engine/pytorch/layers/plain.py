"""The layers for a device and a precision, on torch's operators."""

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Library, Matrix


class Kernels:
    """torch's operators, for any device."""

    name = "torch"
    experts_implementation = "grouped_mm"  # its name in transformers' `ExpertsInterface`
    library: Library | None = None  # the C kernels, if its layers run on them
    rounds_inputs = False  # of products, to less than `dtype`

    def __init__(self, device: torch.device, weight_dtype: torch.dtype, dtype: torch.dtype) -> None:
        self.device = device
        self.weight_dtype = weight_dtype
        self.dtype = dtype  # of the arithmetic
        self.bytes_per_weight: float = dtype.itemsize
        self.bytes_per_table_weight: float = dtype.itemsize  # in the embedding and the head

    def describe_weights(self) -> str:
        """What follows the name in the model's description."""
        return ""

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy on the device. What transformers loaded in float32 it wants in float32."""
        is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
        dtype = self.dtype if is_narrow else tensor.dtype
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        """Copies both. `weight` is `[outputs, inputs]`."""
        linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        if weight.itemsize < 4 or self.weight_dtype.itemsize < self.dtype.itemsize:
            weight = weight.to(self.weight_dtype)
        linear.weight = nn.Parameter(self.keep(weight), requires_grad=False)
        if bias is not None:
            linear.bias = nn.Parameter(self.keep(bias), requires_grad=False)
        return linear

    def head(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        """As `linear`, for the layer that gives the logits."""
        return self.linear(weight, bias)

    def embedding(self, module: nn.Embedding, weight: Tensor, tied: nn.Module | None) -> nn.Embedding:
        """The module with its table, or one to take its place. `tied` is a `head` with the same weight."""
        if isinstance(tied, nn.Linear):
            module.weight = tied.weight
        else:
            module.weight = nn.Parameter(self.keep(weight), requires_grad=False)
        return module

    def list_matrices(self, linear: nn.Module) -> list[Matrix]:
        """A `linear`'s parts as the C kernels take them, with their outputs side by side. Or else none."""
        return []

    def experts(self, module: nn.Module) -> None:
        """Prepares a module of experts, which holds this rank's, for `experts_implementation`."""
