"""The layers on CPU, where arithmetic is in float32 whatever the weights' precision."""

from typing import Any

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Library
from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.engine.pytorch.kernels.cpu.linear import (
    INT4,
    Arena,
    PackedLinear,
    count_weight_bytes,
)
from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.transformers_compat import (
    activate_experts,
    find_experts_norm,
    register_experts,
)


class CpuKernels(Kernels):
    """With no compiler: torch has no quick product of float32 inputs and narrower weights, so they widen."""

    experts_implementation = "stopline_cpu"

    def __init__(self, weight_dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), weight_dtype, torch.float32)
        register_experts(self.experts_implementation, _run_experts)

    def experts(self, module: Any) -> None:
        unstack_experts(module, self)


class NativeKernels(CpuKernels):
    """The C kernels, a layer at a time."""

    name = "native"
    library: Library

    def __init__(self, weight_dtype: torch.dtype, library: Library) -> None:
        super().__init__(weight_dtype)
        self.library = library
        self._arena = Arena()
        # In the embedding and the head, four bits would cost the most accuracy.
        self._table_dtype = torch.int8 if weight_dtype == INT4 else weight_dtype
        self.bytes_per_weight = count_weight_bytes(weight_dtype)
        self.bytes_per_table_weight = count_weight_bytes(self._table_dtype)

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        return self._pack(weight, bias, self.weight_dtype)

    def head(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        return self._pack(weight, bias, self._table_dtype)

    def embedding(self, module: nn.Embedding, weight: Tensor, tied: nn.Module | None) -> nn.Embedding:
        scale = float(getattr(module, "embed_scale", 1))
        if not _only_scales_rows(module, scale):
            return super().embedding(module, weight, None)
        if not isinstance(tied, PackedLinear):
            tied = self._pack(weight, None, self._table_dtype)
        return PackedEmbedding(tied, scale, module.num_embeddings)

    def _pack(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> PackedLinear:
        return PackedLinear(
            weight, None if bias is None else self.keep(bias), dtype, self.library, self._arena
        )


class PackedEmbedding(nn.Embedding):
    """Looks its rows up in a packed matrix, which may be the output head's."""

    def __init__(self, packed: PackedLinear, scale: float, num_embeddings: int) -> None:
        """`packed` has only this rank's rows of the `num_embeddings`."""
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = num_embeddings, packed.in_features
        self.padding_idx = None
        self.embed_scale = scale
        self._packed = (packed,)  # not as a child, or a tied head would have a second path

    @property
    def packed(self) -> PackedLinear:
        return self._packed[0]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.packed.weight

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.packed.rows(token_ids).mul_(self.embed_scale)


def _only_scales_rows(module: nn.Embedding, scale: float) -> bool:
    """A subclass may do anything with its rows."""
    if type(module) is nn.Embedding:
        return True
    if len(list(module.parameters())) > 1:
        return False
    shape, generator = module.weight.shape, torch.Generator().manual_seed(0)
    table = torch.randn(sum(shape), generator=generator).as_strided(shape, (1, 1))
    token_ids = torch.tensor([[0, len(table) // 2, len(table) - 1]])
    rows = torch.func.functional_call(module, {"weight": table}, token_ids)
    return torch.allclose(rows, table[token_ids] * scale)


def choose_cpu_kernels(weight_dtype: torch.dtype, quantization: str) -> CpuKernels:
    if library := load_library():
        return NativeKernels(
            weight_dtype if quantization == "none" else getattr(torch, quantization), library
        )
    if quantization != "none":
        raise StartupError(
            f"quantization={quantization} needs a C compiler with OpenMP: install gcc, or remove the setting."
        )
    return CpuKernels(weight_dtype)


def unstack_experts(module: Any, kernels: Kernels) -> None:
    """Makes a `linear` of each expert's matrices."""
    for side, name in (("ups", "gate_up_proj" if module.has_gate else "up_proj"), ("downs", "down_proj")):
        weights = getattr(module, name)
        biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
        pairs = zip(weights.mT if module.is_transposed else weights, biases, strict=True)
        module.add_module(side, nn.ModuleList(kernels.linear(*pair) for pair in pairs))
        delattr(module, name)


def _run_experts(module: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """`choices` and `weights` are `[tokens, top k]`. Choices beyond the module's experts are other ranks'."""
    experts, order = choices.flatten().sort(stable=True)
    counts = experts.bincount(minlength=module.num_experts).tolist()[: module.num_experts]
    experts, order = experts[: sum(counts)], order[: sum(counts)]
    if not len(order):
        return torch.zeros_like(hidden)

    def multiply(linears: nn.ModuleList, rows: Tensor) -> Tensor:
        parts = zip(linears, rows.split(counts), counts, strict=True)
        return torch.cat([linear(part) for linear, part, count in parts if count])

    tokens = order // choices.shape[1]
    inner = multiply(module.ups, hidden[tokens])
    outputs = multiply(module.downs, activate_experts(module, inner))
    if norm := find_experts_norm(module):
        outputs = norm(outputs, experts)
    return torch.zeros_like(hidden).index_add_(0, tokens, outputs * weights.flatten()[order, None])
