"""The fused stack's layers whose MLP is a mixture of experts."""

from collections.abc import Mapping
from ctypes import pointer
from typing import Any, NamedTuple

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import (
    ExpertChoice,
    ExpertRows,
    Library,
    Mixture,
    Routing,
)
from stopline.deployments.engine.pytorch.kernels.cpu.experts import ExpertMatrices
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Arena, Format, PackedLinear, RowBuffer
from stopline.deployments.engine.pytorch.runtime.memory import narrow
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks


class SparseMlp(NamedTuple):
    """A rank's part of one."""

    router: Any  # transformers' module
    ups: ExpertMatrices
    downs: ExpertMatrices
    num_experts: int

    @staticmethod
    def find(mlp: Any, num_ranks: int) -> "SparseMlp | None":
        """None unless the kernels can take the experts, and the ranks share them out."""
        ups, downs = mlp.experts.ups, mlp.experts.downs
        is_shared_out = num_ranks == 1 or len(ups) < len(mlp.gate.weight)
        if not (ups.matrices and downs.matrices and is_shared_out):
            return None
        return SparseMlp(mlp.gate, ups.matrices, downs.matrices, len(ups))


class Mixtures:
    """Owns everything that its structs point to. Every rank makes one."""

    def __init__(self, mlps: Mapping[int, SparseMlp], library: Library, ranks: Ranks) -> None:
        self.by_layer: dict[int, Any] = {}
        self._mlps = list(mlps.values())
        self._routers: list[PackedLinear] = []
        arena = Arena()
        for index, mlp in mlps.items():
            weight = narrow(mlp.router.weight.data)  # never rounded, since a near tie picks another expert
            self._routers.append(PackedLinear(weight, None, Format.of(weight.dtype), library, arena))
            mixture = Mixture(
                router=self._routers[-1].matrix,
                ups=mlp.ups.table,
                downs=mlp.downs.table,
                first_expert=sum(ranks.exchange(mlp.num_experts)[: ranks.rank]),
                num_experts=mlp.num_experts,
                top_k=mlp.router.top_k,
                normalizes=getattr(mlp.router, "norm_topk_prob", True),
            )
            self.by_layer[index] = pointer(mixture)

    def make_room(self, num_tokens: int, form: Format) -> Routing:
        """In place of the last. `form` is that of the products' inputs."""
        if not self._mlps:
            return Routing()
        router, ups, downs, num_experts = self._mlps[0]
        num_rows = num_tokens * router.top_k
        self._buffers = {
            "scores": RowBuffer.padded(num_tokens, len(router.weight)),
            "inputs": RowBuffer.padded(num_rows, ups.num_inputs, form),
            "gate_up": RowBuffer.padded(num_rows, ups.num_outputs),
            "activated": RowBuffer.padded(num_rows, downs.num_inputs, form),
            "outputs": RowBuffer.padded(num_rows, downs.num_outputs),
        }
        rows = {name: buffer.rows for name, buffer in self._buffers.items()}
        return Routing(**rows, choices=(ExpertChoice * num_rows)(), runs=(ExpertRows * num_experts)())
