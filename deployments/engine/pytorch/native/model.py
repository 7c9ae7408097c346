"""The fused CPU model: a quicker `Model` for the architectures in its table."""

from collections import Counter

from torch import Tensor

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.attention import AttentionLayer
from stopline.deployments.engine.pytorch.batch import Capacity, Chunk
from stopline.deployments.engine.pytorch.native.adapters import StepUpdates
from stopline.deployments.engine.pytorch.native.architectures import find_architecture
from stopline.deployments.engine.pytorch.native.cache import NativeCache
from stopline.deployments.engine.pytorch.native.checkpoint import Checkpoint
from stopline.deployments.engine.pytorch.native.library import load_library
from stopline.deployments.engine.pytorch.native.linear import choose_weight_dtype
from stopline.deployments.engine.pytorch.native.parameters import Parameters
from stopline.deployments.engine.pytorch.native.sharding import Shard
from stopline.deployments.engine.pytorch.native.stack import FusedStack, can_fuse
from stopline.deployments.engine.pytorch.native.surveyor import read_blueprint
from stopline.deployments.engine.pytorch.quantized.scheme import read_scheme
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.pytorch.weights import Weights
from stopline.deployments.model.files import read_json


class FusedModel:
    def __init__(
        self, site: Site, parameters: Parameters, cache: NativeCache, capacity: Capacity, block_bytes: int
    ) -> None:
        blueprint = parameters.blueprint
        self.description = site.describe(blueprint.config["model_type"], parameters.dtype, "fused", capacity)
        self.vocab_size = blueprint.vocab_size
        self.capacity = capacity
        self.weight_bytes = parameters.num_bytes
        self.block_bytes = block_bytes
        self.parameters = parameters
        self._ranks = site.ranks
        self._stack = FusedStack(parameters, cache, site.ranks)
        self._vocabulary_sizes = parameters.shard.vocabulary_sizes
        self._softcap = blueprint.config.get("final_logit_softcapping")

    def forward(self, chunks: list[Chunk], updates: StepUpdates | None = None) -> Tensor:
        logits = self._ranks.join_columns(self._stack.forward(chunks, updates), self._vocabulary_sizes)
        if self._softcap:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        return logits

    def close(self) -> None:
        pass


def load(site: Site, weights: Weights | None) -> FusedModel | None:
    """None, on every rank, for a model or a machine that it does not suit."""
    ranks, max_seq_len = site.ranks, site.spec.max_seq_len
    architecture = find_architecture(read_json(site.folder / "config.json"), ranks.size, max_seq_len)
    if site.device.type != "cpu" or architecture is None or read_scheme(site.folder):
        return None
    library = load_library()
    if not all(ranks.exchange(library is not None)) or library is None:
        return None
    with ranks.failing_together():
        blueprint = read_blueprint(site.folder) if ranks.rank == 0 else None
    blueprint = ranks.exchange(blueprint)[0]
    assert blueprint is not None
    # The table is asked again, now that the config has its defaults.
    if not can_fuse(blueprint) or not find_architecture(blueprint.config, ranks.size, max_seq_len):
        return None

    shard = Shard(blueprint, ranks.rank, ranks.size)
    heads = (shard.num_heads, shard.num_kv_heads, shard.head_size, shard.head_size)
    layers = [AttentionLayer(*heads, scoring) for scoring in blueprint.arithmetic.scorings]
    by_window: Counter[int | None] = Counter()
    for layer in layers:
        by_window[layer.window] += NativeCache.block_bytes(layer, library)
    with ranks.failing_together():
        weights = weights or Checkpoint(site.folder)
        stored = weights.dtype("layers.0.self_attn.o_proj.weight")
        dtype = choose_weight_dtype(site.spec.engine.quantization, site.choose_dtype(stored))
        parameters = Parameters(blueprint, architecture, shard, dtype, library)
        memory.check_weights_fit(parameters.num_bytes, site.free_bytes)
    capacity = site.plan_cache(memory.Needs(dict(by_window)), parameters.num_bytes)
    with ranks.failing_together():
        parameters.load(weights)
    return FusedModel(site, parameters, NativeCache(layers, capacity, library), capacity, by_window.total())
