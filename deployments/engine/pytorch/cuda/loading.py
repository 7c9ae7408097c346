"""Starts the Triton path: checks it, measures the largest step, sizes the cache and captures the graphs."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.cuda.check import check_attention, check_sampling
from stopline.deployments.engine.pytorch.cuda.choice import give_way
from stopline.deployments.engine.pytorch.cuda.fusions import Fusions
from stopline.deployments.engine.pytorch.cuda.graphs import CudaRecorder, InterpretedRecorder, Recorder
from stopline.deployments.engine.pytorch.cuda.model import CudaModel
from stopline.deployments.engine.pytorch.cuda.profiling import measure_free_bytes
from stopline.deployments.engine.pytorch.general import model as general
from stopline.deployments.engine.pytorch.general.check import ROUNDED_TOLERANCE, check_against_plain
from stopline.deployments.engine.pytorch.general.kernels import Kernels
from stopline.deployments.engine.pytorch.general.loading import blaming
from stopline.deployments.engine.pytorch.general.network import choose_kernels, load_network
from stopline.deployments.engine.pytorch.general.placing import walk_text_modules
from stopline.deployments.engine.pytorch.images.vision import Vision
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.pytorch.weights import Weights
from stopline.deployments.engine.scheduling.batch import Capacity, Model
from stopline.deployments.messages.errors import StartupError

logger = logging.getLogger(__name__)


def load(site: Site, weights: Weights | None) -> Model:
    """Every rank calls this."""
    gc.collect()  # a draft model that was loaded to be measured
    # `site.free_bytes` leaves out what is promised to others, which the driver knows nothing of.
    free_before = memory.free_bytes(site.device, site.ranks.local_size)
    network = load_network(site, weights, _choose_kernels)
    vision = Vision(site, network) if site.takes_images else None
    if any(layer.scoring.sees_runs for layer in network.layers):  # the kernel is causal
        give_way(site, "an image's tokens see each other (language_model_only=true turns images off)")
        return general.start(site, network, vision)
    with _advising(site, "gpu_path=plain"), blaming("The Triton kernels failed the start-up check"):
        modules = dict.fromkeys(module for _, module in walk_text_modules(network.module))
        model = CudaModel(site, network, Fusions(list(modules)), vision.splicer if vision else None)
        check_attention(network.layers, network.dtype, model.cache_dtype, site.device)
        check_sampling(model.vocab_size, site.device)
    model.allocate(Capacity(num_blocks=4, num_states=2 if network.states else 0))  # enough for the checks
    _check_eager_steps(site, model)

    make_recorder = _choose_recorder(site)
    taken = model.weight_bytes
    if site.device.type == "cuda":
        if make_recorder:
            model.capture(make_recorder())  # only to learn their size
        make_recorder = make_recorder if model.graphs else None  # what failed once is not tried again
        with site.ranks.failing_together():
            taken = free_before - measure_free_bytes(model, site.spec)
    model.allocate((vision.site if vision else site).plan_cache(model.needs, taken))
    if make_recorder:
        model.capture(make_recorder())
    if model.graphs:
        _check_steps(site, model, "cuda_graphs=false")
    model.encode_image = vision.check(model) if vision else None
    model.description = model.describe()
    return model


def _choose_kernels(site: Site, dtype: torch.dtype) -> Kernels:
    if site.device.type == "cuda":
        return choose_kernels(site, dtype)
    # The interpreter's products are wrong in bfloat16.
    return Kernels(site.device, dtype, torch.float32 if dtype == torch.bfloat16 else dtype)


def _choose_recorder(site: Site) -> Callable[[], Recorder] | None:
    if not site.spec.engine.cuda_graphs:
        return None
    return CudaRecorder if site.device.type == "cuda" else InterpretedRecorder


@contextmanager
def _advising(site: Site, remedy: str) -> Iterator[None]:
    try:
        with site.ranks.failing_together():
            yield
    except StartupError as error:
        raise StartupError(f"{str(error).removesuffix('.')}. Try {remedy}.") from error


def _check_steps(site: Site, model: CudaModel, remedy: str) -> None:
    tolerance = ROUNDED_TOLERANCE if model.cache_dtype == torch.uint8 else None
    with _advising(site, remedy):
        check_against_plain(model, model.network, site.spec.max_seq_len, tolerance)


def _check_eager_steps(site: Site, model: CudaModel) -> None:
    remedy = "kv_cache_dtype=auto" if model.cache_dtype == torch.uint8 else "gpu_path=plain"
    try:
        _check_steps(site, model, remedy)
    except StartupError as error:
        model.fusions = None
        _check_steps(site, model, remedy)
        logger.warning("Only attention runs on Triton, since the other kernels failed: %s", error.__cause__)
