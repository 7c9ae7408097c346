"""The general `Model`, which runs each step eagerly on any device."""

from collections import Counter

import torch
from msgspec import structs
from torch import Tensor

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.general.check import check_against_plain
from stopline.deployments.engine.pytorch.general.network import Inputs, Network, load_network
from stopline.deployments.engine.pytorch.images.store import Encode
from stopline.deployments.engine.pytorch.images.vision import Vision
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.pytorch.weights import Weights
from stopline.deployments.engine.scheduling.batch import Chunk, Model


class GeneralModel:
    def __init__(self, site: Site, network: Network, vision: Vision | None = None) -> None:
        """Every rank calls this."""
        kernels, spec = network.kernels, site.spec
        needs = count_needs(network, kernels.block_bytes(network.layers))
        step_bytes = memory.estimate_step_bytes(
            spec.engine, spec.max_seq_len, network.activation_bytes, network.vocab_size
        )
        capacity = site.plan_cache(needs, network.weight_bytes, step_bytes)
        self.capacity = structs.replace(
            network.restrict(capacity), min_batch_tokens=vision.min_batch_tokens if vision else 0
        )
        route = f"transformers' layers on {kernels.name} kernels{kernels.remark}"
        self.description = site.describe(
            network.module.config.model_type, kernels.weight_dtype, route, capacity
        )
        self.vocab_size = network.vocab_size
        self.weight_bytes = network.weight_bytes
        self.block_bytes = sum(needs.block_bytes.values())
        self.network = network
        self.encode_image: Encode | None = None
        self._splicer = vision.splicer if vision else None
        self._cache = kernels.cache(network.layers, capacity)
        if network.states:
            network.states.allocate(capacity.num_states)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        token_ids: list[int] = []
        positions: list[int] = []
        is_long: list[bool] = []
        logit_rows: list[int] = []
        for chunk in chunks:
            token_ids += chunk.token_ids
            first = chunk.start + chunk.shift
            positions += range(first, first + len(chunk.token_ids))
            is_long += [chunk.is_long] * len(chunk.token_ids)
            logit_rows += range(len(token_ids) - chunk.num_logits, len(token_ids))
        network = self.network
        columns = torch.tensor([token_ids, positions, is_long], device=network.device)
        inputs = Inputs(
            token_ids=columns[0],
            positions=columns[1],
            logit_rows=torch.tensor(logit_rows or [0], device=network.device),
            attend=self._cache.begin_step(chunks),
            is_long=columns[2].bool() if any(is_long) else None,
            state_groups=network.states.group(chunks) if network.states else (),
            for_images=self._splicer.arguments(chunks, columns[0], columns[1]) if self._splicer else {},
        )
        return network.run(inputs)[: len(logit_rows)].float()

    def close(self) -> None:
        pass


def count_needs(network: Network, block_bytes: list[int]) -> memory.Needs:
    """From the bytes of a block in each layer."""
    by_window: Counter[int | None] = Counter()
    for layer, size in zip(network.layers, block_bytes, strict=True):
        by_window[layer.window] += size
    return memory.Needs(dict(by_window), network.states.slot_bytes if network.states else 0)


def load(site: Site, weights: Weights | None) -> Model:
    network = load_network(site, weights)
    return start(site, network, Vision(site, network) if site.takes_images else None)


def start(site: Site, network: Network, vision: Vision | None) -> Model:
    """Every rank calls this."""
    model = GeneralModel(vision.site if vision else site, network, vision)
    with site.ranks.failing_together():
        check_against_plain(model, network, site.spec.max_seq_len)
    model.encode_image = vision.check(model) if vision else None
    return model
