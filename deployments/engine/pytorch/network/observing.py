"""Learns what a model's layers need from a cache, by watching them read a few tokens.

Nothing is taken from a model's name or settings. Whatever is seen here that we cannot do is refused.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer, Scoring
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.transformers_compat import describe_queries, read_attention_implementation

NUM_TOKENS = 7
_IMPLEMENTATION = "stopline_observed"
_HONOURED = {"scaling", "sliding_window", "softcap", "s_aux", "is_causal"}
# Models hand their own arguments down to attention, which has no use for these.
_IRRELEVANT = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "dropout"}

Argument = int | str  # a position or a keyword


class AttentionCall(NamedTuple):
    """One use of the attention interface."""

    module: nn.Module
    layer: AttentionLayer
    key: Tensor
    value: Tensor


class _Holder(NamedTuple):
    """A running module that was given the cache."""

    module: nn.Module
    cache_argument: Argument
    run_again: Callable[[], Any]


@dataclass
class Mixer:
    """A module with recurrent or convolution state."""

    cache_argument: Argument
    states: set[tuple[int, str, int]]  # a layer of transformers' cache, its attribute, and an index in that
    restarts: bool = False  # given several tokens at once, it starts from zeros, whatever its state


@dataclass
class Observation:
    cache: Any = None  # transformers' own, as the tokens left it
    calls: list[AttentionCall] = field(default_factory=list)
    mixers: dict[nn.Module, Mixer] = field(default_factory=dict)
    cached: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)  # what each would store
    counters: dict[nn.Module, Argument] = field(default_factory=dict)  # ask the cache for their position
    vocab_size: int = 0


def set_attention(model: Any, implementation: str) -> None:
    """Of the text model only."""
    config = model.config
    parts = [name for name in config.sub_configs if getattr(config, name) is config.get_text_config()]
    model.set_attn_implementation(dict.fromkeys(["", *parts], implementation))


def observe(model: Any, device: torch.device, max_seq_len: int) -> Observation:
    observer = _Observer(model, max_seq_len)
    AttentionInterface.register(_IMPLEMENTATION, observer.attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, observer.make_mask)
    set_attention(model, _IMPLEMENTATION)
    if read_attention_implementation(model.config.get_text_config()) == _IMPLEMENTATION:
        observer.seen.cache.get_mask_sizes = lambda *_, **__: (max_seq_len, 0)  # so that rules reach that far
    parameters = inspect.signature(model.forward).parameters
    name = next((name for name in ("cache", "past_key_values", "cache_params") if name in parameters), None)
    if name is None:
        raise observer.refusal("it takes no cache")
    positions = torch.arange(min(NUM_TOKENS, max_seq_len), device=device)[None]
    options = {name: observer.seen.cache}
    if "logits_to_keep" in parameters:  # as in a step, since some models take other ways for a number
        options["logits_to_keep"] = positions[0]
    with observer.following():
        output = model(input_ids=positions, position_ids=positions, use_cache=True, **options)
    seen = observer.seen
    seen.vocab_size = output.logits.shape[-1]
    attending = {call.module for call in seen.calls}
    if not (attending or seen.mixers) or not all(attending & set(module.modules()) for module in seen.cached):
        raise observer.refusal("its layers do not use transformers' attention interface")
    if any(attending & set(mixer.modules()) for mixer in seen.mixers):
        raise observer.refusal("its attention layers keep recurrent state of their own")
    if observer.convolutions.difference(*(mixer.modules() for mixer in seen.mixers)):
        raise observer.refusal("its layers keep state outside transformers' cache")
    if seen.counters.keys() - attending:
        raise observer.refusal("its layers take their position from the cache")
    observer.try_mixers()
    return seen


class _Observer:
    def __init__(self, model: Any, max_seq_len: int) -> None:
        self._model = model
        self._max_seq_len = max_seq_len
        # Each with its window and whether that is chunked, or with the reason to refuse a layer that uses it.
        self._masks: list[tuple[Tensor, tuple[int | None, bool] | str]] = []
        self._holders: list[_Holder] = []
        self._reruns: dict[nn.Module, Callable[[], Any]] = {}  # of the mixers
        self.convolutions: set[nn.Module] = set()  # that ran, and so mixed neighbouring tokens
        cache: Any = DynamicCache(config=model.config)
        self.seen = Observation(cache)

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"The PyTorch engine cannot serve {self._model.config.model_type}: {reason}.")

    @contextmanager
    def following(self) -> Iterator[None]:
        """Notes which module makes each use of the cache."""
        notes = {
            "update": self._note_keys,
            "get_seq_length": self._note_counter,
            "update_conv_state": lambda *a, **k: self._note_state("conv_states", *a, **k),
            "update_recurrent_state": lambda *a, **k: self._note_state("recurrent_states", *a, **k),
        }
        with ExitStack() as stack:
            for module in self._model.modules():
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            for name in notes.keys() & dir(self.seen.cache):
                setattr(self.seen.cache, name, _noting(notes[name], getattr(self.seen.cache, name)))
                stack.callback(delattr, self.seen.cache, name)
            yield

    def try_mixers(self) -> None:
        """A recurrent state that is all NaN stays so, unless the module has not read it."""
        for module, mixer in self.seen.mixers.items():
            places = [
                (self.seen.cache.layers[layer].recurrent_states, index)
                for layer, attribute, index in mixer.states
                if attribute == "recurrent_states"
            ]
            for states, index in places:
                states[index].fill_(torch.nan)
            self._reruns[module]()
            mixer.restarts = not all(states[index].isnan().any() for states, index in places)

    def make_mask(
        self, *, mask_function: Callable[..., Tensor], local_size: int | None = None, **sizes: Any
    ) -> Tensor:
        """A token for the kind of mask. Its rule is tried here, also far beyond the tokens at hand."""
        size, (length, device) = local_size or self._max_seq_len, describe_queries(sizes)
        points = torch.tensor([0, 1, 2, size - 1, size, size + 1, 2 * size - 1, 2 * size, 2 * size + 1])
        points = points[points < self._max_seq_len].to(device)
        query, key, zero = points[:, None], points[None, :], points[0]
        visible = mask_function(zero, zero, query, key)
        kind: tuple[int | None, bool] | str = "its mask is of an unknown kind"
        if (visible & (key > query)).any():
            kind = "it is not a causal decoder"
        for is_chunked, is_near in ((True, query // size == key // size), (False, query - key < size)):
            if (visible == ((key <= query) & is_near)).all():
                kind = (size if size < self._max_seq_len else None, is_chunked)
        mask = zero.new_zeros(1, 1, length, length, dtype=sizes["dtype"])
        self._masks.append((mask, kind))
        return mask

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        for name in sorted(options.keys() - _HONOURED - _IRRELEVANT):
            if options[name] is not None and options[name] is not False:
                raise self.refusal(f"its attention takes the option {name}, which the engine does not know")
        if options.get("is_causal") is False:
            raise self.refusal("it is not a causal decoder")
        kinds = (kind for mask, kind in self._masks if mask is attention_mask)
        if isinstance(kind := next(kinds, "it makes or edits its own attention mask"), str):
            raise self.refusal(kind)
        if query.shape[2] != key.shape[2]:
            raise self.refusal("it attends to more than its tokens")
        window, is_chunked = kind
        scale = options.get("scaling")
        scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
        scoring = Scoring(scale, window, options.get("softcap"), is_chunked)
        sinks = None if options.get("s_aux") is None else options["s_aux"].float().flatten()
        layer = AttentionLayer(query.shape[1], key.shape[1], key.shape[-1], value.shape[-1], scoring, sinks)
        self.seen.calls.append(AttentionCall(module, layer, key, value))
        return query.new_zeros(1, query.shape[2], layer.num_heads, layer.value_size), None

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if isinstance(module, nn.Conv1d) and module.kernel_size != (1,):
            self.convolutions.add(module)
        given: list[tuple[int | str, Any]] = [*enumerate(arguments), *keywords.items()]
        for argument, value in given:
            if value is self.seen.cache:
                self._holders.append(_Holder(module, argument, partial(module, *arguments, **keywords)))
                return

    def _leave(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if self._holders and self._holders[-1].module is module:
            self._holders.pop()

    def _note_keys(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> None:
        self.seen.cached[self._holders[-1].module] = (key, value)

    def _note_counter(self, *_: Any, **__: Any) -> None:
        """The model as a whole asks too, for its masks and for positions that it is not given."""
        module, argument, _rerun = self._holders[-1]
        if not isinstance(module, PreTrainedModel):
            self.seen.counters[module] = argument

    def _note_state(self, attribute: str, _: Tensor, layer_idx: int, state_idx: int = 0, **__: Any) -> None:
        module, argument, rerun = self._holders[-1]
        self._reruns[module] = rerun
        mixer = self.seen.mixers.setdefault(module, Mixer(argument, set()))
        mixer.states.add((layer_idx, attribute, state_idx))


def _noting(note: Callable[..., None], method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        note(*arguments, **keywords)
        return method(*arguments, **keywords)

    return call


def put_argument(
    argument: Argument, value: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(argument, str):
        return arguments, keywords | {argument: value}
    return (*arguments[:argument], value, *arguments[argument + 1 :]), keywords
