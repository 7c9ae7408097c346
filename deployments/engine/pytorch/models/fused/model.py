"""The fused CPU model: the general one's weights and cache, with a quicker way through a step."""

from torch import Tensor

from stopline.deployments.engine.pytorch.images.splicing import Splicer
from stopline.deployments.engine.pytorch.kernels.cpu.attention import NativeCache
from stopline.deployments.engine.pytorch.lora.store import Adaptable
from stopline.deployments.engine.pytorch.models.fused.adapters import FusedAdapters
from stopline.deployments.engine.pytorch.models.fused.decoder import Decoder
from stopline.deployments.engine.pytorch.models.fused.stack import FusedStack
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.scheduling.batch import Chunk


class FusedModel(GeneralModel):
    is_fused = True

    def __init__(
        self, context: RankContext, network: Network, splicer: Splicer | None, decoder: Decoder
    ) -> None:
        super().__init__(context, network, splicer)
        self._decoder = decoder

    def forward(self, chunks: list[Chunk]) -> Tensor:
        return self._stack.forward(chunks) if self.is_fused else super().forward(chunks)

    def make_adaptable(self) -> Adaptable:
        return FusedAdapters(self._stack) if self.is_fused else super().make_adaptable()

    def _describe_path(self) -> str:
        return "fused" if self.is_fused else super()._describe_path()

    def _allocate_cache(self) -> None:
        super()._allocate_cache()
        assert isinstance(self._cache, NativeCache)
        self._stack = FusedStack(self._decoder, self.network.layers, self._cache, self.ranks)
