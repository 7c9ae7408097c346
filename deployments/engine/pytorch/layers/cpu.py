"""The layers on CPU, where arithmetic is in float32 whatever the weights' precision."""

from typing import Any

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Library, Matrix
from stopline.deployments.engine.pytorch.kernels.cpu.library import load_library
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Arena, Format, PackedLinear
from stopline.deployments.engine.pytorch.layers.experts import run_experts, unstack_experts
from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.transformers_compat import register_experts

_QUANTIZATIONS = {"bfloat16": Format.BFLOAT16_PAIRS, "int8": Format.INT8, "int4": Format.INT4}


class CpuKernels(Kernels):
    """With no compiler: torch has no quick product of float32 inputs and narrower weights, so they widen."""

    experts_implementation = "stopline_cpu"

    def __init__(self, weight_dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), weight_dtype, torch.float32)
        register_experts(self.experts_implementation, run_experts)

    def experts(self, module: Any) -> None:
        unstack_experts(module, self)


class NativeKernels(CpuKernels):
    """The C kernels, a layer at a time."""

    name = "native"
    library: Library

    def __init__(self, weight_dtype: torch.dtype, form: Format, library: Library) -> None:
        super().__init__(weight_dtype)
        self.library, self.rounds_inputs = library, form.rounds_inputs
        self._arena = Arena()
        # In the embedding and the head, four bits would cost the most accuracy.
        self._format, self._table_format = form, Format.INT8 if form == Format.INT4 else form
        self.bytes_per_weight = form.weight_bytes
        self.bytes_per_table_weight = self._table_format.weight_bytes

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        return self._pack(weight, bias, self._format)

    def head(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        return self._pack(weight, bias, self._table_format)

    def list_matrices(self, linear: nn.Module) -> list[Matrix]:
        return [linear.matrix] if isinstance(linear, PackedLinear) else []

    def embedding(self, module: nn.Embedding, weight: Tensor, tied: nn.Module | None) -> nn.Embedding:
        scale = float(getattr(module, "embed_scale", 1))
        if not _only_scales_rows(module, scale):
            return super().embedding(module, weight, None)
        if not isinstance(tied, PackedLinear):
            tied = self._pack(weight, None, self._table_format)
        return PackedEmbedding(tied, scale, module.num_embeddings)

    def _pack(self, weight: Tensor, bias: Tensor | None, form: Format) -> PackedLinear:
        return PackedLinear(
            weight, None if bias is None else self.keep(bias), form, self.library, self._arena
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
    library = load_library()
    if quantization == "none":
        return (
            NativeKernels(weight_dtype, Format.of(weight_dtype), library)
            if library
            else CpuKernels(weight_dtype)
        )
    if library is None:
        raise StartupError(
            f"quantization={quantization} needs a C compiler with OpenMP: install gcc, or remove the setting."
        )
    if quantization == "bfloat16" and not library.has_bfloat16:
        raise StartupError(
            "quantization=bfloat16 needs a processor and a compiler with AVX-512 BF16 or AMX, and the "
            f"best kernels here are {library.name}: remove it."
        )
    return NativeKernels(getattr(torch, quantization), _QUANTIZATIONS[quantization], library)
