"""Loads a rank's part of the weights, in the same way for every model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from stopline.deployments.engine.pytorch.images.tower import copy_tower, empty_towers
from stopline.deployments.engine.pytorch.layers.cpu import choose_cpu_kernels
from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.engine.pytorch.loading.pretrained import (
    advising,
    blaming,
    build_skeleton,
    load_module,
)
from stopline.deployments.engine.pytorch.network.checkpoint import Checkpoint, open_tensors
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.pytorch.network.placing import Placer
from stopline.deployments.engine.pytorch.quantized.checkpoint import QuantizedCheckpoint
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.pytorch.runtime.memory import check_weights_fit
from stopline.deployments.engine.pytorch.support.requirements import overflows_float16
from stopline.deployments.engine.pytorch.support.scheme import read_scheme


def load_network(
    context: RankContext, make_kernels: Callable[[RankContext, torch.dtype], Kernels]
) -> Network:
    """Every rank calls this."""
    # With its tower a model is of another class, and larger.
    with (
        advising("language_model_only=true" if context.takes_images else None),
        context.ranks.failing_together(),
    ):
        skeleton = build_skeleton(context.folder, context.takes_images)
        tensors, scheme = open_tensors(context.folder), read_scheme(context.folder)
        checkpoint = QuantizedCheckpoint(scheme, tensors, skeleton) if scheme else Checkpoint(tensors)
        dtype = choose_dtype(context, checkpoint.dtype, skeleton.config.to_dict())
        kernels = checkpoint.adapt(make_kernels(context, dtype))
        placer = Placer(skeleton, kernels, context.ranks)
        estimate = placer.weight_bytes - checkpoint.estimate_saving(context.ranks.size)
        check_weights_fit(estimate, context.free_bytes)
        with placer.sharding_experts():
            module = load_module(skeleton, checkpoint.select(placer.share_experts), kernels.dtype)
        with blaming(f"The PyTorch engine cannot serve {module.config.model_type}"):
            tower = copy_tower(module, kernels) if context.takes_images and context.ranks.rank == 0 else None
            empty_towers(module, kernels)
            placer.place(module)
            checkpoint.settle(module)
            network = Network(module, placer, context.spec.max_seq_len)
    network.tower = tower
    network.weight_bytes += sum(each.nbytes for each in tower.parameters()) if tower else 0
    network.weight_bytes -= checkpoint.count_saving()
    return network


def choose_dtype(context: RankContext, stored: torch.dtype, config: Mapping[str, Any]) -> torch.dtype:
    """The precision of the weights, given the checkpoint's and its config.json."""
    if context.spec.engine.dtype != "auto":
        return getattr(torch, context.spec.engine.dtype)
    is_gpu = context.device.type == "cuda"
    if stored in (torch.float16, torch.bfloat16):
        return torch.bfloat16 if is_gpu and overflows_float16(config) else stored
    # float32 would leave the tensor cores idle.
    has_bfloat16 = is_gpu and torch.cuda.get_device_capability(context.device) >= (8, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def choose_kernels(context: RankContext, weight_dtype: torch.dtype) -> Kernels:
    if context.device.type == "cpu":
        return choose_cpu_kernels(weight_dtype, context.spec.engine.quantization)
    return Kernels(context.device, weight_dtype, weight_dtype)


def choose_triton_kernels(context: RankContext, dtype: torch.dtype) -> Kernels:
    """The interpreter's products are wrong in bfloat16."""
    is_widened = context.device.type == "cpu" and dtype == torch.bfloat16
    return Kernels(context.device, dtype, torch.float32 if is_widened else dtype)
