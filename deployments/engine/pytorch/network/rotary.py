"""Rotary scaling that depends on a sequence's length. transformers would take the batch's longest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.transformers_compat import rope_parameters


class LongRope:
    """Gives each token the factors for its own sequence: the long ones once that exceeds `limit`."""

    def __init__(self, model: nn.Module, max_seq_len: int) -> None:
        self.limit: int | None = None
        self.is_long: Tensor | None = None  # for each token of the step that is running
        modules: list[Any] = [module for module in model.modules() if hasattr(module, "rope_type")]
        for module in modules:
            parameters = rope_parameters(module.config)
            by_layer = [each for each in parameters.values() if isinstance(each, dict)] or [parameters]
            for options in by_layer:
                if options.get("rope_type") == "dynamic":
                    _fix_dynamic(module, max_seq_len)
            limits = {
                each["original_max_position_embeddings"]
                for each in by_layer
                if each.get("rope_type") == "longrope"
            }
            if limits := {limit for limit in limits if limit < max_seq_len}:
                if len(limits | ({self.limit} - {None})) > 1:
                    raise StartupError(
                        "The PyTorch engine cannot serve longrope with several trained lengths."
                    )
                self.limit = limits.pop()
                module.forward = partial(self._run, module.forward)

    def _run(
        self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *rest: Any, **options: Any
    ) -> Any:
        if self.is_long is None or self.limit is None:
            return forward(x, position_ids, *rest, **options)
        short = forward(x, position_ids.clamp_max(self.limit - 1), *rest, **options)
        long = forward(x, nn.functional.pad(position_ids, (0, 1), value=self.limit), *rest, **options)
        return tuple(
            torch.where(self.is_long[:, None], a[:, :-1], b) for a, b in zip(long, short, strict=True)
        )


def _fix_dynamic(module: Any, max_seq_len: int) -> None:
    """Beyond the trained length every new token would change all angles. Within it they never change."""
    if max_seq_len > (limit := module.config.max_position_embeddings):
        raise StartupError(
            "The PyTorch engine serves dynamic rotary scaling up to the trained length only: "
            f"set max_seq_len={limit} or less."
        )
    if module.rope_type == "dynamic":
        module.rope_type = "default"  # which spares each step a read from the device
