"""The fused CPU model: the general one's weights and cache, with a quicker way through a step."""

import logging

from torch import Tensor

from stopline.deployments.engine.pytorch.fused.decoder import Decoder, find_decoder
from stopline.deployments.engine.pytorch.fused.stack import FusedStack
from stopline.deployments.engine.pytorch.general import model as general
from stopline.deployments.engine.pytorch.general.check import check_against_plain
from stopline.deployments.engine.pytorch.general.network import Network
from stopline.deployments.engine.pytorch.images.vision import Vision
from stopline.deployments.engine.pytorch.native.cache import NativeCache
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.scheduling.batch import Chunk, Model
from stopline.deployments.messages.errors import StartupError

logger = logging.getLogger(__name__)


class FusedModel(general.GeneralModel):
    def __init__(self, site: Site, network: Network, vision: Vision | None, decoder: Decoder) -> None:
        """Every rank calls this."""
        super().__init__(site, network, vision)
        assert isinstance(self._cache, NativeCache)
        kernels, name = network.kernels, network.module.config.model_type
        self.description = site.describe(name, kernels.weight_dtype, f"fused{kernels.remark}", self.capacity)
        self.stack = FusedStack(decoder, network.layers, self._cache, site.ranks)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        return self.stack.forward(chunks)


def start(site: Site, network: Network, vision: Vision | None) -> Model | None:
    """None, on every rank, for a model that the stack does not suit or does not get right."""
    decoder = find_decoder(network, site.ranks.size)
    if not all(site.ranks.exchange(decoder is not None)) or decoder is None:
        return None
    model = FusedModel(vision.site if vision else site, network, vision, decoder)
    try:
        with site.ranks.failing_together():
            check_against_plain(model, network, site.spec.max_seq_len)
    except StartupError as error:
        logger.warning("The fused model is not used. %s", error)
        return None
    model.encode_image = vision.check(model) if vision else None
    return model
