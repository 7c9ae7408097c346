"""The general `Model`, which runs each step eagerly on any device."""

from collections import Counter

import torch
from msgspec import structs
from torch import Tensor

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.batch import Chunk, Model
from stopline.deployments.engine.pytorch.general.check import check_against_plain
from stopline.deployments.engine.pytorch.general.network import Inputs, Network, load_network
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.pytorch.weights import Weights


class GeneralModel:
    def __init__(self, site: Site, network: Network) -> None:
        """Every rank calls this."""
        kernels, spec = network.kernels, site.spec
        needs = count_needs(network, kernels.block_bytes(network.layers))
        step_bytes = memory.estimate_step_bytes(spec.engine, spec.max_seq_len, network.activation_bytes)
        capacity = site.plan_cache(needs, network.weight_bytes, step_bytes)
        self.capacity = structs.replace(capacity, rotary_limit=network.rotary_limit)
        route = f"transformers' layers on {kernels.name} kernels{kernels.remark}"
        self.description = site.describe(
            network.module.config.model_type, kernels.weight_dtype, route, capacity
        )
        self.vocab_size = network.vocab_size
        self.weight_bytes = network.weight_bytes
        self.block_bytes = sum(needs.block_bytes.values())
        self.network = network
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
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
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
    model = GeneralModel(site, network)
    with site.ranks.failing_together():
        check_against_plain(model, network, site.spec.max_seq_len)
    return model
