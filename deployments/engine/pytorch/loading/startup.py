"""The one sequence by which every model starts. Every rank goes through it, and all fail together.

1. Load the weights, try a picture, and choose the fastest model for what was loaded.
2. Check its steps on a small cache. On the Triton path, measure the largest one.
3. Plan the cache and allocate it. On the Triton path, capture the graphs and check them.
4. Check a picture's steps, and make ready for adapters.
"""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import structs

from stopline.deployments.engine.pytorch.cache.planning import plan_cache
from stopline.deployments.engine.pytorch.images.splicing import Splicer
from stopline.deployments.engine.pytorch.loading.check import check_against_plain
from stopline.deployments.engine.pytorch.loading.cuda.choice import give_way, takes_triton_path
from stopline.deployments.engine.pytorch.loading.cuda.profiling import measure_free_bytes
from stopline.deployments.engine.pytorch.loading.network import (
    choose_kernels,
    choose_triton_kernels,
    load_network,
)
from stopline.deployments.engine.pytorch.loading.pretrained import advising, blaming
from stopline.deployments.engine.pytorch.loading.vision import Vision
from stopline.deployments.engine.pytorch.lora.store import AdapterStore
from stopline.deployments.engine.pytorch.models.fused.decoder import find_decoder
from stopline.deployments.engine.pytorch.models.fused.model import FusedModel
from stopline.deployments.engine.pytorch.models.general import GeneralModel
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.pytorch.runtime.memory import free_bytes
from stopline.deployments.engine.pytorch.support.requirements import check_transformers
from stopline.deployments.engine.pytorch.support.scheme import read_scheme
from stopline.deployments.engine.scheduling.batch import Capacity
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import read_json

logger = logging.getLogger(__name__)


class Startup:
    def __init__(self, context: RankContext) -> None:
        """Steps 1 and 2."""
        is_plain = context.device.type == "cpu" and not (context.takes_images or read_scheme(context.folder))
        check_transformers(read_json(context.folder / "config.json"), is_plain)
        # `context.free_bytes` leaves out what is promised to others, which the driver knows nothing of.
        free_before = free_bytes(context.device, context.ranks.local_size)
        model, self._vision = _load(context)
        self.model = model
        model.allocate(Capacity(num_blocks=4, num_states=2 if model.network.states else 0))
        remedy = "gpu_path=plain" if context.spec.engine.kv_cache_dtype == "auto" else "kv_cache_dtype=auto"
        with advising(remedy if model.sampler else None):
            self._check_or_unfuse(self._check_steps)
        self.taken_bytes = model.weight_bytes  # beside the cache
        self._wants_graphs = context.spec.engine.cuda_graphs
        if model.sampler and context.device.type == "cuda":
            self._capture()  # only to learn their size
            with context.ranks.failing_together():
                self.taken_bytes = free_before - measure_free_bytes(model, context.spec)

    def plan_cache(self, draft_block_bytes: int = 0) -> Capacity:
        """The largest that every rank has room for, with a draft model's bytes under each block."""
        model, context = self.model, self.model.context
        engine, free = context.spec.engine, context.free_bytes - self.taken_bytes
        if context.device.type == "cuda" and engine.has_adapters:
            free -= engine.lora_memory
        block_bytes = Counter(model.cache_cost.block_bytes) + Counter({None: draft_block_bytes})
        cost = model.cache_cost._replace(block_bytes=block_bytes)
        with context.ranks.failing_together():
            own = plan_cache(engine, context.spec.max_seq_len, cost, model.estimate_step_bytes(), free)
        return min(
            context.ranks.exchange(own),
            key=lambda each: (each.num_blocks, sum(each.window_blocks.values()), each.num_states),
        )

    def finish(self, capacity: Capacity) -> GeneralModel:
        """Steps 3 and 4."""
        model, vision = self.model, self._vision
        model.allocate(structs.replace(capacity, min_batch_tokens=vision.min_batch_tokens if vision else 0))
        self._capture()
        if self._wants_graphs:
            with advising("cuda_graphs=false"):
                self._check_steps()
        if vision:
            with vision.refusing_on_failure():
                self._check_or_unfuse(self._check_steps, partial(vision.check_steps, model))
            model.encode_image = vision.encode
        if model.context.spec.engine.has_adapters:
            model.adapters = AdapterStore(model.context, model.make_adaptable())
        return model

    def _capture(self) -> None:
        """What has failed once is not tried again."""
        self._wants_graphs = self._wants_graphs and self.model.capture()

    def _check_steps(self) -> None:
        with self.model.ranks.failing_together():
            check_against_plain(self.model)

    def _check_or_unfuse(self, *checks: Callable[[], None]) -> None:
        """If the last check fails, the model does without its fused kernels, provided that all then pass."""
        try:
            checks[-1]()
        except StartupError as error:
            if not self.model.is_fused:
                raise
            self.model.is_fused = False
            try:
                for check in checks:
                    check()
            except StartupError:
                self.model.is_fused = True
                raise
            logger.warning("The fused kernels are not used: %s", error)


def _load(context: RankContext) -> tuple[GeneralModel, Vision | None]:
    is_triton = takes_triton_path(context)
    network = load_network(context, choose_triton_kernels if is_triton else choose_kernels)
    vision = Vision(context, network) if context.takes_images else None
    context, splicer = (vision.context, vision.splicer) if vision else (context, None)
    if is_triton and any(layer.scoring.sees_runs for layer in network.layers):  # the kernel is causal
        give_way(context, "an image's tokens see each other (language_model_only=true turns images off)")
    elif is_triton:
        return _make_cuda_model(context, network, splicer), vision
    decoder = find_decoder(network, context.ranks.size)
    if all(context.ranks.exchange(decoder is not None)) and decoder:
        return FusedModel(context, network, splicer, decoder), vision
    return GeneralModel(context, network, splicer), vision


def _make_cuda_model(context: RankContext, network: Network, splicer: Splicer | None) -> GeneralModel:
    # These bring in Triton.
    from stopline.deployments.engine.pytorch.loading.cuda.check import check_attention, check_sampling
    from stopline.deployments.engine.pytorch.models.cuda.model import CudaModel

    problem = "The Triton kernels failed the start-up check"
    with advising("gpu_path=plain"), context.ranks.failing_together(), blaming(problem):
        model = CudaModel(context, network, splicer)
        check_attention(network.layers, network.dtype, model.cache_dtype, context.device)
        check_sampling(model.vocab_size, context.device)
    return model
