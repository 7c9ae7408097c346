"""The layers for a quantized checkpoint, and the account of what stayed packed."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor, nn

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Matrix
from stopline.deployments.engine.pytorch.layers.cpu import CpuKernels
from stopline.deployments.engine.pytorch.layers.experts import unstack_experts
from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.engine.pytorch.quantized.cpu import CpuProduct, list_parts
from stopline.deployments.engine.pytorch.quantized.linear import Product, QuantizedLinear
from stopline.deployments.engine.pytorch.quantized.matrix import CodeType, PackedMatrix, QuantizedMatrix
from stopline.deployments.engine.pytorch.quantized.tensor import QuantizedTensor, WidenedCount
from stopline.deployments.engine.pytorch.runtime.memory import show_bytes
from stopline.deployments.messages.errors import one_line

logger = logging.getLogger(__name__)

_TRIAL_ROWS = (1, 21)
_TRIAL_OUTPUTS = 160


class PackingKernels(Kernels):
    """Another `Kernels`, but for the weights that are still `QuantizedTensor` when they get here."""

    def __init__(self, inner: Kernels, method: str, widened: WidenedCount) -> None:
        super().__init__(inner.device, inner.weight_dtype, inner.dtype)
        self.name, self.library, self.rounds_inputs = inner.name, inner.library, inner.rounds_inputs
        self.experts_implementation = inner.experts_implementation
        self.bytes_per_weight = inner.bytes_per_weight
        self.bytes_per_table_weight = inner.bytes_per_table_weight
        self._inner, self._method, self._widened = inner, method, widened
        self._make_product: Callable[..., Product] | None = None
        self._trusted: dict[tuple[CodeType, int, bool], bool] = {}
        self._num_weights = self._num_bytes = 0
        if inner.library:
            self._make_product = partial(CpuProduct, inner.library)
        elif not isinstance(inner, CpuKernels) and find_spec("triton"):
            from stopline.deployments.engine.pytorch.quantized.gpu import GpuProduct

            self._make_product = partial(GpuProduct, inner.device)

    @property
    def can_pack(self) -> bool:
        return self._make_product is not None

    @property
    def saved_bytes(self) -> int:
        return int(self._num_weights * self.bytes_per_weight) - self._num_bytes

    @property
    def widened_bytes(self) -> int:
        return int(self._widened.num_widened * self.bytes_per_weight)

    def describe_weights(self) -> str:
        parts = [f"packed in {show_bytes(self._num_bytes)}"] if self._num_bytes else []
        if self.widened_bytes:
            parts.append(f"widened to {show_bytes(self.widened_bytes)}")
        return f", a rank's {self._method} weights {' and '.join(parts)}" if parts else ""

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        if not isinstance(weight, QuantizedTensor):
            return self._inner.linear(weight, bias)
        if self.can_pack and (matrices := weight.read_matrices()):
            packed = [self._pack(part) for part in next(matrices)]
            if all(packed):
                products = [self._keep(each) for each in packed if each]
                bias = None if bias is None else self.keep(bias)
                source = cast(QuantizedTensor, self.keep(weight.to(self.dtype)))
                return QuantizedLinear(products, source, bias)
        return self._inner.linear(weight.widen(), bias)

    def head(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        return (
            self.linear(weight, bias)
            if isinstance(weight, QuantizedTensor)
            else self._inner.head(weight, bias)
        )

    def embedding(self, module: nn.Embedding, weight: Tensor, tied: nn.Module | None) -> nn.Embedding:
        return self._inner.embedding(
            module, weight.widen() if isinstance(weight, QuantizedTensor) else weight, tied
        )

    def list_matrices(self, linear: nn.Module) -> list[Matrix]:
        is_packed = self.library and isinstance(linear, QuantizedLinear)
        return list_parts(cast(QuantizedLinear, linear)) if is_packed else self._inner.list_matrices(linear)

    def experts(self, module: Any) -> None:
        if isinstance(self._inner, CpuKernels):
            unstack_experts(module, self)
            return
        names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        packed = [self._pack_alike(getattr(module, name), module.is_transposed) for name in names]
        if not all(packed):
            self._inner.experts(module)
            return
        from stopline.deployments.engine.pytorch.layers.cuda import run_experts

        for name, matrices in zip(names, packed, strict=True):
            delattr(module, name)
            module.add_module(name, self._keep(*matrices))
        module.forward = partial(run_experts, module)

    def _pack(self, matrix: QuantizedMatrix) -> PackedMatrix | None:
        """None if that would save nothing, as with groups of a few inputs."""
        words = matrix.pack()
        is_smaller = words.words.nbytes + words.scales.nbytes < matrix.codes.numel() * self.dtype.itemsize
        return words if is_smaller and self._trusts(matrix, words) else None

    def _pack_alike(self, experts: Tensor, is_transposed: bool) -> list[PackedMatrix]:
        """Empty unless one launch can serve them all, which GPTQ's act-order rules out."""
        if not (self.can_pack and isinstance(experts, QuantizedTensor)):
            return []
        packed = []
        for first, *others in (
            cast(QuantizedTensor, experts.mT if is_transposed else experts).read_matrices() or ()
        ):
            if others or not (words := self._pack(first)) or words.order is not None:
                return []
            packed.append(words)
        return packed if len({(each.kind, each.group_size) for each in packed}) == 1 else []

    def _keep(self, *matrices: PackedMatrix) -> Product:
        assert self._make_product is not None
        product = self._make_product(*matrices)
        self._num_weights += sum(each.num_inputs * each.words.shape[1] for each in matrices)
        self._num_bytes += product.num_bytes
        return product

    def _trusts(self, matrix: QuantizedMatrix, words: PackedMatrix) -> bool:
        """The start-up check would run this kernel on both of its sides. So each form has a trial here."""
        form = words.kind, words.group_size, words.order is None
        if form not in self._trusted:
            problem = self._try(matrix.take(0, slice(_TRIAL_OUTPUTS)))
            if problem:
                logger.warning("The kernel for %s weights is not used: %s", words.kind.name, problem)
            self._trusted[form] = not problem
        return self._trusted[form]

    def _try(self, matrix: QuantizedMatrix) -> str | None:
        assert self._make_product is not None
        wide, generator = matrix.widen(), torch.Generator().manual_seed(0)
        tolerance = max(1e-4, 2 * torch.finfo(self.dtype).eps)
        for num_rows in _TRIAL_ROWS:
            x = torch.randn(num_rows, wide.shape[1], generator=generator).to(self.dtype)
            try:
                found = self._make_product(matrix.pack())(x.to(self.device)).float().cpu()
            except Exception as error:  # whatever Triton says of a GPU that it cannot compile for
                return one_line(error)
            expected = x.float() @ wide.T
            if not (found - expected).norm() <= tolerance * expected.norm():
                return "its product differs from that of the widened weights"
        return None
