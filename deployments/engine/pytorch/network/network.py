"""transformers' model, made to run a step of many sequences as one row of tokens."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from stopline.deployments.engine.pytorch.kernels.attention import Attend, AttentionLayer
from stopline.deployments.engine.pytorch.network.latent import Latent, find_latent
from stopline.deployments.engine.pytorch.network.observing import (
    Argument,
    AttentionCall,
    observe,
    put_argument,
    set_attention,
)
from stopline.deployments.engine.pytorch.network.placing import Placer
from stopline.deployments.engine.pytorch.network.rotary import LongRope
from stopline.deployments.engine.pytorch.network.states import StateGroup, States
from stopline.deployments.model.transformers_compat import supports_sdpa

_IMPLEMENTATION = "stopline"  # it has no entry among the masks, so transformers builds none


class StepInputs(NamedTuple):
    """A step, as tensors on the device."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    is_long: Tensor  # [tokens]: whose sequences exceed `rotary_limit`
    logit_rows: Tensor  # at least one
    attend: Attend
    state_groups: Sequence[StateGroup]
    for_images: Mapping[str, Any]  # more arguments of the model's forward, or other `position_ids`


class Network:
    """It builds no mask and reads nothing from the device, so a step can be captured in a CUDA graph."""

    def __init__(self, module: Any, placer: Placer, max_seq_len: int) -> None:
        self.module = module
        self.tower: Any = None  # on rank 0 of a group that takes images
        self.kernels = placer.kernels
        self.splits = placer.plan.linears
        self._units = placer.plan.units
        self.device, self.dtype = self.kernels.device, self.kernels.dtype
        self.weight_bytes = placer.weight_bytes
        self._long_rope = LongRope(module, max_seq_len)
        self.rotary_limit = self._long_rope.limit
        with placer.alone():
            seen = observe(module, self.device, max_seq_len)
        self.vocab_size = seen.vocab_size
        self.states = States(seen, self.device) if seen.mixers else None
        self.layers: list[AttentionLayer] = []
        self.latents: dict[nn.Module, Latent] = {}  # these have absorbed the weights behind `expand_kv`
        self._indices: list[int] = []  # in `layers`, for each use of attention in a step
        for place, call in enumerate(seen.calls):
            self._add_call(call, seen.calls[:place], seen.cached.get(call.module))
        self.layers_of: dict[nn.Module, list[int]] = {}  # each attending module's indices in `layers`
        for call, index in zip(seen.calls, self._indices, strict=True):
            self.layers_of.setdefault(call.module, []).append(index)
        for counter, argument in seen.counters.items():
            counter.register_forward_pre_hook(partial(self._tell_positions, argument), with_kwargs=True)
        self._inputs: StepInputs | None = None
        self._calls = count()
        self._keeps_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        AttentionInterface.register(_IMPLEMENTATION, _attend_paged)
        set_attention(module, _IMPLEMENTATION)

    @property
    def activation_bytes(self) -> int:
        """About the most that a token holds at once: an MLP's values, and copies of its hidden state."""
        config = self.module.config.get_text_config()
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * config.hidden_size
        copies = 8 + 2 * (getattr(config, "num_experts_per_tok", None) or 0)
        return (4 * inner + copies * config.hidden_size) * self.dtype.itemsize

    def find_first_heads(self) -> list[int] | None:
        """Which of each layer's key-value heads is this rank's first. None if they are not split plainly."""
        firsts = [0] * len(self.layers)
        for path, module in self.module.named_modules():
            if module in self.layers_of and module not in self.latents:
                around = [each for each in self._units if not each or f"{path}.".startswith(f"{each}.")]
                for index in self.layers_of[module] if around else ():
                    if (heads := self._units[max(around, key=len)]).size != self.layers[index].num_kv_heads:
                        return None
                    firsts[index] = heads.parts[0].start
        return firsts

    def run(self, inputs: StepInputs) -> Tensor:
        """`[logit rows, vocabulary]`, on every rank."""
        self._begin(inputs)
        try:
            logits = self.module(
                input_ids=inputs.token_ids[None],
                use_cache=False,
                **{"position_ids": inputs.positions[None], **inputs.for_images},
                **({"logits_to_keep": inputs.logit_rows} if self._keeps_logits else {}),
            ).logits[0]
        finally:
            self._begin(None)
        return logits if self._keeps_logits else logits[inputs.logit_rows]

    def run_plainly(self, token_ids: list[int], **arguments: Any) -> Tensor:
        """One sequence's logits by the model's own attention, masks and positions."""
        # Eager attention keeps its scores in 16 bits, which some overflow. But only it has caps and sinks.
        is_plain = all(layer.sinks is None and layer.scoring.softcap is None for layer in self.layers)
        can_widen = self.dtype.itemsize < 4 and is_plain and supports_sdpa(self.module)
        set_attention(self.module, "sdpa" if can_widen else "eager")
        try:
            return self.module(
                input_ids=torch.tensor([token_ids], device=self.device), use_cache=False, **arguments
            ).logits[0]
        finally:
            set_attention(self.module, _IMPLEMENTATION)

    def _begin(self, inputs: StepInputs | None) -> None:
        self._inputs, self._calls = inputs, count()
        self._long_rope.is_long = inputs.is_long if inputs else None
        if self.states:
            self.states.begin(inputs.state_groups if inputs else None)

    def _add_call(
        self, call: AttentionCall, earlier: list[AttentionCall], cached: tuple[Tensor, Tensor] | None
    ) -> None:
        module: Any = call.module
        module.attend_paged = self._attend
        if module not in self.latents and (latent := find_latent(module, call.layer, cached)):
            self.latents[module] = latent
            module.expand_kv = partial(self._expand_latent, module.expand_kv)
        # A layer that borrows another's keys and values writes the same again, into the same blocks.
        for other, index in zip(earlier, self._indices, strict=True):
            is_borrowed = other.key is call.key and other.value is call.value
            if is_borrowed and call.layer.sinks is None and other.layer == call.layer:
                self._indices.append(index)
                return
        self._indices.append(len(self.layers))
        self.layers.append(self.latents[module].layer if module in self.latents else call.layer)

    def _attend(self, module: nn.Module, *tensors: Tensor) -> Tensor:
        """`[1, heads, tokens, size]` in, and `[1, tokens, heads, size]` out."""
        assert self._inputs is not None
        attend, index = self._inputs.attend, self._indices[next(self._calls)]
        if module in self.latents:
            attend = partial(self.latents[module].attend, attend)
        return attend(index, *(tensor[0].transpose(0, 1) for tensor in tensors)).contiguous()[None]

    def _expand_latent(self, expand: Callable[..., Any], latent: Tensor, rotary: Tensor) -> Any:
        return (latent, rotary) if self._inputs else expand(latent, rotary)

    def _tell_positions(self, argument: Argument, module: nn.Module, arguments: Any, keywords: Any) -> Any:
        if self._inputs is None:
            return None
        return put_argument(argument, _Offsets(self._inputs.positions), arguments, keywords)


class _Offsets(NamedTuple):
    """The cache of a layer that adds the cache's length to each token's row to find its position."""

    positions: Tensor

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _attend_paged(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    """The options are those that were observed."""
    return module.attend_paged(module, query, key, value), None
