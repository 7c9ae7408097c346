"""Loads the model on every rank, and runs each step on all of them."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from stopline.deployments.engine.lora.files import AdapterError
from stopline.deployments.engine.pytorch.config import PyTorchSpec
from stopline.deployments.engine.pytorch.cuda.choice import takes_triton_path
from stopline.deployments.engine.pytorch.drafts.loading import load_with_draft
from stopline.deployments.engine.pytorch.fused import model as fused
from stopline.deployments.engine.pytorch.general import model as general
from stopline.deployments.engine.pytorch.general.network import load_network
from stopline.deployments.engine.pytorch.general.requirement import check_transformers
from stopline.deployments.engine.pytorch.images.vision import Vision
from stopline.deployments.engine.pytorch.lora.store import AdapterStore, Order, open_store
from stopline.deployments.engine.pytorch.quantized.scheme import read_scheme
from stopline.deployments.engine.pytorch.ranks import Ranks
from stopline.deployments.engine.pytorch.site import Site, claim_site
from stopline.deployments.engine.pytorch.weights import Weights
from stopline.deployments.engine.scheduling.batch import Chunk, Model
from stopline.deployments.engine.scheduling.scheduler import Drafter
from stopline.deployments.model.files.locating import read_json

_STEP = msgspec.msgpack.Decoder(list[Chunk] | Order | None)  # None ends the group


class Runner:
    """On rank 0, a `Model` that passes its steps to the other ranks, which `follow`."""

    drafter: Drafter | None = None

    def __init__(self, model: Model, ranks: Ranks, adapters: AdapterStore | None = None) -> None:
        self.description = model.description
        self.vocab_size = model.vocab_size
        self.capacity = model.capacity
        self.weight_bytes = model.weight_bytes
        self.block_bytes = model.block_bytes
        self.encode_image = getattr(model, "encode_image", None)
        self.sampler = getattr(model, "sampler", None)
        self.model = model
        self._ranks = ranks
        self._adapters = adapters

    # Not inference mode: the caller could not edit the logits outside it.
    @torch.no_grad()
    def forward(self, chunks: list[Chunk]) -> Tensor:
        self._announce(chunks)
        return self._run(chunks)

    def give(self, order: Order) -> bool | AdapterError:
        """To every rank's adapters, between two steps."""
        self._announce(order)
        return self._obey(order)

    def close(self) -> None:
        self._announce(None)
        self.model.close()

    @torch.no_grad()
    def follow(self) -> None:
        """Runs rank 0's steps until it closes."""
        while (message := _STEP.decode(self._ranks.listen())) is not None:
            if isinstance(message, list):
                self._run(message)
            else:
                self._obey(message)
        self.model.close()

    def _run(self, chunks: list[Chunk]) -> Tensor:
        if self._adapters and any(chunk.adapter for chunk in chunks):
            return self._adapters.forward(chunks)
        return self.model.forward(chunks)

    def _obey(self, order: Order) -> bool | AdapterError:
        assert self._adapters is not None
        return self._adapters.obey(order)

    def _announce(self, message: list[Chunk] | Order | None) -> None:
        if self._ranks.size > 1:
            self._ranks.announce(msgspec.msgpack.encode(message))


@torch.no_grad()
def load_model(spec: PyTorchSpec, comm: Any = None, weights: Weights | None = None) -> Runner:
    """Every rank of the MPI communicator calls this. A `StartupError` on one is raised on all.

    `weights` stand in for the checkpoint's.
    """
    site = claim_site(spec, comm, needs_weights=weights is None)
    model, drafter = load_with_draft(site, weights, _load)
    runner = Runner(model, site.ranks, open_store(site, model))
    runner.drafter = drafter
    return runner


def _load(site: Site, weights: Weights | None) -> Model:
    is_plain = site.device.type == "cpu" and not site.takes_images and not read_scheme(site.folder)
    check_transformers(read_json(site.folder / "config.json"), is_plain)
    if takes_triton_path(site):
        from stopline.deployments.engine.pytorch.cuda import loading  # brings in Triton

        return loading.load(site, weights)
    network = load_network(site, weights)
    vision = Vision(site, network) if site.takes_images else None
    return fused.start(site, network, vision) or general.start(site, network, vision)
