"""transformers' model, made to run a step of many sequences as one row of tokens."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor, nn
from transformers import AttentionInterface

from stopline.deployments.engine.pytorch import memory
from stopline.deployments.engine.pytorch.attention import Attend, AttentionLayer
from stopline.deployments.engine.pytorch.general.cpu import choose_cpu_kernels
from stopline.deployments.engine.pytorch.general.kernels import Kernels
from stopline.deployments.engine.pytorch.general.latent import Latent, find_latent
from stopline.deployments.engine.pytorch.general.loading import blaming, build_skeleton, load_module
from stopline.deployments.engine.pytorch.general.observing import (
    Argument,
    Call,
    observe,
    put_argument,
    set_attention,
)
from stopline.deployments.engine.pytorch.general.placing import Placer
from stopline.deployments.engine.pytorch.general.rotary import LongRope
from stopline.deployments.engine.pytorch.general.states import StateGroup, States
from stopline.deployments.engine.pytorch.general.tensors import Checkpoint, open_tensors, stand_in
from stopline.deployments.engine.pytorch.images.tower import copy_tower, count_bytes, empty_towers
from stopline.deployments.engine.pytorch.precision import overflows_float16
from stopline.deployments.engine.pytorch.quantized.checkpoint import QuantizedCheckpoint
from stopline.deployments.engine.pytorch.quantized.scheme import read_scheme
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.pytorch.weights import Weights
from stopline.deployments.engine.scheduling.batch import Capacity
from stopline.deployments.messages.errors import StartupError

_IMPLEMENTATION = "stopline"  # it has no entry among the masks, so transformers builds none


class Inputs(NamedTuple):
    """A step, as tensors on the device."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    logit_rows: Tensor  # at least one
    attend: Attend
    is_long: Tensor | None = None  # [tokens], if the network has a `rotary_limit`
    state_groups: Sequence[StateGroup] = ()
    for_images: Mapping[str, Any] = {}  # more arguments of the model's forward, or other `position_ids`


class Network:
    """It builds no mask and reads nothing from the device, so a step can be captured in a CUDA graph."""

    def __init__(self, module: Any, placer: Placer, max_seq_len: int, tower: Any = None) -> None:
        self.module = module
        self.tower = tower  # on rank 0 of a group that takes images
        self.kernels = placer.kernels
        self.splits = placer.plan.linears
        self.device, self.dtype = self.kernels.device, self.kernels.dtype
        self.weight_bytes = placer.weight_bytes + count_bytes(tower)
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
        self._inputs: Inputs | None = None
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

    def restrict(self, capacity: Capacity) -> Capacity:
        """With the limits that these layers set on the scheduler."""
        most = self.states.max_resumed_tokens if self.states else None
        return structs.replace(capacity, rotary_limit=self.rotary_limit, max_resumed_tokens=most)

    def run(self, inputs: Inputs) -> Tensor:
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
        can_widen = self.dtype.itemsize < 4 and is_plain and getattr(self.module, "_supports_sdpa", False)
        set_attention(self.module, "sdpa" if can_widen else "eager")
        try:
            return self.module(
                input_ids=torch.tensor([token_ids], device=self.device), use_cache=False, **arguments
            ).logits[0]
        finally:
            set_attention(self.module, _IMPLEMENTATION)

    def _begin(self, inputs: Inputs | None) -> None:
        self._inputs, self._calls = inputs, count()
        self._long_rope.is_long = inputs.is_long if inputs else None
        if self.states:
            self.states.begin(inputs.state_groups if inputs else None)

    def _add_call(self, call: Call, earlier: list[Call], cached: tuple[Tensor, Tensor] | None) -> None:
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


def choose_kernels(site: Site, weight_dtype: torch.dtype) -> Kernels:
    if site.device.type == "cpu":
        return choose_cpu_kernels(weight_dtype, site.spec.engine.quantization)
    return Kernels(site.device, weight_dtype, weight_dtype)


@contextmanager
def _advising_text_only(site: Site) -> Iterator[None]:
    """With its tower a model is of another class, and larger."""
    try:
        yield
    except StartupError as error:
        if not site.takes_images:
            raise
        raise StartupError(f"{str(error).removesuffix('.')}. language_model_only=true may help.") from error


def load_network(
    site: Site, weights: Weights | None, make_kernels: Callable[[Site, torch.dtype], Kernels] = choose_kernels
) -> Network:
    """Every rank calls this. `weights` stand in for the checkpoint's."""
    with site.ranks.failing_together(), _advising_text_only(site):
        skeleton = build_skeleton(site.folder, site.takes_images)
        tensors = stand_in(weights, skeleton) if weights else open_tensors(site.folder)
        scheme = None if weights else read_scheme(site.folder)
        checkpoint = QuantizedCheckpoint(scheme, tensors, skeleton) if scheme else Checkpoint(tensors)
        dtype = site.choose_dtype(checkpoint.dtype)
        if (
            dtype == torch.float16
            and site.device.type != "cpu"
            and overflows_float16(skeleton.config.to_dict())
        ):
            dtype = torch.bfloat16
        placer = Placer(skeleton, checkpoint.adapt(make_kernels(site, dtype)), site.ranks)
        memory.check_weights_fit(
            placer.weight_bytes - checkpoint.estimate_saving(site.ranks.size), site.free_bytes
        )
        with placer.cutting_experts():
            module = load_module(skeleton, checkpoint.select(placer.share_experts), placer.kernels.dtype)
        with blaming(f"The PyTorch engine cannot serve {module.config.model_type}"):
            tower = copy_tower(module, placer.kernels) if site.takes_images and site.ranks.rank == 0 else None
            empty_towers(module, placer.kernels)
            placer.place(module)
            checkpoint.settle(module)
            network = Network(module, placer, site.spec.max_seq_len, tower)
    network.weight_bytes -= checkpoint.count_saving()
    return network
