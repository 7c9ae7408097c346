"""Leaves in a model only this rank's part of the weights, on its device, and joins the ranks' results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.engine.pytorch.network.experts import is_experts, route_experts
from stopline.deployments.engine.pytorch.network.splits import (
    LinearSplit,
    is_linear,
    plan_splits,
    read_matrix,
)
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks
from stopline.deployments.engine.pytorch.runtime.shard import Shard
from stopline.deployments.model.transformers_compat import keep_experts


class Placer:
    """Modules keep their paths. Sums and gathers are forward hooks, so an earlier hook sees a rank's part."""

    def __init__(self, skeleton: Any, kernels: Kernels, ranks: Ranks) -> None:
        self.kernels = kernels
        self.plan = plan_splits(skeleton, ranks.rank, ranks.size)
        self._ranks = ranks
        self._is_alone = False
        route_experts(skeleton, kernels.experts_implementation, Shard.whole)
        experts = [module for _, module in walk_text_modules(skeleton) if is_experts(module)]
        self._splits_experts = ranks.size > 1 and bool(experts) and all(map(self._can_split, experts))
        self.weight_bytes = self._count_bytes(skeleton)

    def share_experts(self, count: int) -> Shard:
        return self._share(count) if self._splits_experts else Shard.whole(count)

    @contextmanager
    def sharding_experts(self) -> Iterator[None]:
        """While transformers loads. It stacks a layer's experts in new memory, so they cannot wait."""

        def keep_ours(module: Any, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
            if parameter is None or parameter.is_meta or not is_experts(module):
                return None
            part = self.share_experts(len(parameter)).take(parameter.data, 0)
            if self._splits_experts or part.device != self.kernels.device:
                parameter.data = part.to(self.kernels.device, copy=True)
            return parameter

        with register_module_parameter_registration_hook(keep_ours):  # type: ignore[arg-type]
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Shapes are right but values are not, and a rank that fails leaves no other waiting."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def place(self, model: Any) -> None:
        if any(map(is_experts, model.modules())):
            model.set_experts_implementation(self.kernels.experts_implementation)
        route_experts(model, self.kernels.experts_implementation, self.share_experts)
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = head is not None and is_linear(head) and head.weight is getattr(table, "weight", None)
        head_path = next((path for path, module in walk_text_modules(model) if module is head), None)
        del head
        # By path, so that no list keeps the old modules and their files' pages.
        for path in {id(module): path for path, module in walk_text_modules(model)}.values():
            module = model.get_submodule(path)
            if is_linear(module):
                make = self.kernels.head if path == head_path else self.kernels.linear
                model.set_submodule(path, self._place_linear(make, module, self.plan.linears.get(path)))
            elif is_experts(module):
                self._place_experts(module)
            elif not (module is table and isinstance(table, nn.Embedding)):
                self._place_tensors(path, module)
            if path in self.plan.group_sizes:
                module.num_key_value_groups = self.plan.group_sizes[path]
        if isinstance(table, nn.Embedding):
            placed = self._place_table(table, model.get_output_embeddings() if is_tied else None)
            for path in [path for path, module in walk_text_modules(model) if module is table]:
                model.set_submodule(path, placed)

    def _place_linear(
        self, make: Callable[..., nn.Module], module: Any, split: LinearSplit | None
    ) -> nn.Module:
        weight, bias = read_matrix(module).data, module.bias
        if split and split.kind == "inputs":
            weight, bias = split.shard.take(weight, 1), bias if self._ranks.rank == 0 else None
        elif split:
            weight, bias = split.shard.take(weight, 0), None if bias is None else split.shard.take(bias, 0)
        linear = make(weight, bias)
        if split and split.kind == "inputs":
            linear.register_forward_hook(self._sum)
        elif split and split.kind == "gathered":
            size = self._ranks.size
            widths = [Shard.share(split.shard.full_size, 1, rank, size).size for rank in range(size)]
            linear.register_forward_hook(partial(self._gather, widths))
        return linear

    def _place_tensors(self, path: str, module: nn.Module) -> None:
        for name, parameter in list(module.named_parameters(recurse=False)):
            shard = self.plan.vectors.get(f"{path}.{name}")
            kept = self.kernels.keep(shard.take(parameter.data, 0) if shard else parameter.data)
            module.register_parameter(name, nn.Parameter(kept, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, self.kernels.keep(buffer))

    def _place_table(self, table: nn.Embedding, tied: nn.Module | None) -> nn.Module:
        """Each rank looks up the tokens in its share of the vocabulary, and gives zeros for the others."""
        shard = self._share(len(table.weight))
        table = self.kernels.embedding(table, shard.take(table.weight.data, 0), tied)
        for name, buffer in list(table.named_buffers()):
            setattr(table, name, self.kernels.keep(buffer))
        if self._ranks.size == 1:
            return table
        look_up, table.padding_idx = table.forward, None

        def look_up_ours(token_ids: Tensor) -> Tensor:
            indices = token_ids - shard.parts[0].start
            nearest = indices.clamp(0, shard.size - 1)
            return look_up(nearest).masked_fill((indices != nearest)[..., None], 0)

        table.forward = look_up_ours  # type: ignore[method-assign,assignment]
        table.register_forward_hook(self._sum)
        return table

    def _place_experts(self, module: Any) -> None:
        if self._splits_experts:
            ours = self._share(module.num_experts).parts[0]
            keep_experts(module, len(ours))
            module.register_forward_pre_hook(partial(_renumber_experts, ours))
            module.register_forward_hook(self._sum)
        self.kernels.experts(module)
        self._place_tensors("", module)

    def _can_split(self, experts: Any) -> bool:
        return experts.num_experts >= self._ranks.size and all(
            len(parameter) == experts.num_experts and "." not in name
            for name, parameter in experts.named_parameters()
        )

    def _count_bytes(self, skeleton: Any) -> int:
        kernels, table, head = self.kernels, skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        sizes: dict[int, float] = {}  # by identity, so that tied weights count once
        for path, module in walk_text_modules(skeleton):
            for parameter in module.parameters(recurse=False):
                shard = Shard.whole(1)
                if split := self.plan.linears.get(path):
                    shard = split.shard
                elif is_experts(module):
                    shard = self.share_experts(len(parameter))
                elif module is table:
                    shard = self._share(len(parameter))
                each: float = kernels.dtype.itemsize
                if parameter.ndim > 1 and (module is table or module is head):
                    each = kernels.bytes_per_table_weight
                elif parameter.ndim > 1 and (is_linear(module) or is_experts(module)):
                    each = kernels.bytes_per_weight
                sizes[id(parameter)] = parameter.numel() * shard.size / shard.full_size * each
        return round(sum(sizes.values()))

    def _share(self, count: int) -> Shard:
        return Shard.share(count, 1, self._ranks.rank, self._ranks.size)

    def _sum(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        output = output.contiguous()
        if not self._is_alone:
            self._ranks.sum(output)
        return output

    def _gather(self, widths: list[int], module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if self._is_alone:
            return output.new_zeros(*output.shape[:-1], sum(widths))
        return self._ranks.share_columns(output, widths)


def walk_text_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Parents first. Towers for images and sound are left out, and so stay unread in their files."""
    text_config = model.config.get_text_config()
    towers: tuple[str, ...] = ()
    for path, module in model.named_modules(remove_duplicate=False):
        is_part = isinstance(module, PreTrainedModel) and model.config is not text_config
        if is_part and type(module.config) not in (type(model.config), type(text_config)):
            towers += (f"{path}.",)
        if not f"{path}.".startswith(towers):
            yield path, module


def _renumber_experts(ours: range, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """As transformers has it, another rank's expert is the one after our last."""
    hidden, choices, weights = inputs
    is_ours = (choices >= ours.start) & (choices < ours.stop)
    return hidden, torch.where(is_ours, choices - ours.start, len(ours)), weights * is_ours
