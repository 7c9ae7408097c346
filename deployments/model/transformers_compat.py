"""What differs between transformers 4.57, which TensorRT-LLM 1.2 pins, and 5. Imports no torch.

The older one has what the Llama-shaped families need on CPU, and no more. The private names of
transformers that have no public twin are read here too, and nowhere else.
"""

from collections.abc import Callable, Mapping
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any


def transformers_version() -> str:
    return version("transformers")


def has_transformers_5() -> bool:
    return int(transformers_version().partition(".")[0]) >= 5


def read_response_template(tokenizer: Any) -> tuple[dict[str, Any], bool]:
    """What a tokenizer ships for `parse_response`, and whether this version can parse by it."""
    if template := getattr(tokenizer, "response_template", None):
        return template, True
    return tokenizer.init_kwargs.get("response_template") or {}, False


def register_experts(name: str, forward: Callable[..., Any]) -> None:
    if has_transformers_5():
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(name, forward)


def as_state_dict(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Only 5 takes stand-ins that it reads one at a time."""
    return dict(tensors) if has_transformers_5() else {name: each[...] for name, each in tensors.items()}


def describe_queries(mask_arguments: Mapping[str, Any]) -> tuple[int, Any]:
    """Their number and device, from what a mask's maker is given."""
    if "q_length" in mask_arguments:
        return mask_arguments["q_length"], mask_arguments["device"]
    return len(mask_arguments["cache_position"]), mask_arguments["cache_position"].device


def rope_parameters(config: Any) -> dict[str, Any]:
    """In the form of transformers 5: one set of options, or one for each kind of layer."""
    if hasattr(config, "rope_parameters"):
        return config.rope_parameters
    options = getattr(config, "rope_scaling", None) or {}
    trained = getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
    return {"rope_type": options.get("type"), "original_max_position_embeddings": trained} | options


def read_rotary(decoder: Any, layer: int) -> tuple[float, ...]:
    """A scale, and then the frequencies. Gemma 3 has some for each kind of layer, in one module or in two."""
    rotary, prefix = decoder.rotary_emb, ""
    if not hasattr(rotary, "inv_freq"):
        prefix = f"{decoder.config.layer_types[layer]}_"
    elif hasattr(decoder, "rotary_emb_local") and decoder.layers[layer].self_attn.is_sliding:
        rotary = decoder.rotary_emb_local
    return getattr(rotary, f"{prefix}attention_scaling"), *getattr(rotary, f"{prefix}inv_freq").tolist()


def supports_sdpa(model: Any) -> bool:
    return model._supports_sdpa


def read_attention_implementation(config: Any) -> str:
    return config._attn_implementation


def read_experts_implementation(experts: Any) -> str:
    return experts.config._experts_implementation


def make_experts(base: type, implementation: str) -> Any:
    """An empty module that runs through `ExpertsInterface`, with its matrices' inputs first. Needs 5."""
    from transformers.integrations.moe import use_experts_implementation

    kind = use_experts_implementation(type(base.__name__, (base,), {}), is_transposed=True)
    return kind(SimpleNamespace(_experts_implementation=implementation))


def keep_experts(experts: Any, count: int) -> None:
    """Tells the module that it holds only so many, and that a choice beyond them is another rank's."""
    experts.num_experts, experts._is_expert_parallel = count, True


def activate_experts(experts: Any, inner: Any) -> Any:
    """What comes between their two products."""
    return experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)


def find_experts_norm(experts: Any) -> Callable[[Any, Any], Any] | None:
    """What a few models do after the second product. It takes the rows, and each one's expert."""
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None
