"""The architectures we serve. transformers has their code; this table says how to cut and fuse it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from stopline.deployments.errors import StartupError

Axis = Literal["query", "key_value", "mlp"]


@dataclass(frozen=True)
class Fusion:
    """How a pre-norm layer with rotary attention and a gated MLP differs from Llama's."""

    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None
    norm_offset: float = 0.0  # added to every norm's weight
    scales_embedding: bool = False  # by the root of the hidden size
    interleaves_rotary: bool = False  # pairs neighbours, not the two halves


@dataclass(frozen=True)
class Architecture:
    """Modules are named from the decoder layer."""

    split_outputs: Mapping[str, tuple[Axis, ...]]  # each with the segments of its output, in order
    split_inputs: Mapping[str, Axis]  # their outputs are summed over the ranks
    fusion: Fusion | None = None  # without one, transformers' layers run also where the native ones could
    layers: str = "layers"
    attention: str = "self_attn"
    activation_field: str = "hidden_act"  # of the config
    transposes_weights: bool = False  # stores them `[inputs, outputs]`


_ATTENTION: dict[str, tuple[Axis, ...]] = {
    "self_attn.q_proj": ("query",),
    "self_attn.k_proj": ("key_value",),
    "self_attn.v_proj": ("key_value",),
}
_GATE_UP: dict[str, tuple[Axis, ...]] = {"mlp.gate_up_proj": ("mlp", "mlp")}
_LLAMA = Architecture(
    split_outputs={**_ATTENTION, "mlp.gate_proj": ("mlp",), "mlp.up_proj": ("mlp",)},
    split_inputs={"self_attn.o_proj": "query", "mlp.down_proj": "mlp"},
    fusion=Fusion(),
)
_GEMMA = Fusion(norm_offset=1.0, scales_embedding=True)
_GEMMA2 = replace(
    _GEMMA,
    before_mlp="pre_feedforward_layernorm",
    after_attention="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
)
_GLM = Fusion(interleaves_rotary=True)
_GLM4 = replace(_GLM, after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")

# By the `model_type` of config.json.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": replace(_LLAMA, fusion=_GEMMA),
    "gemma2": replace(_LLAMA, fusion=_GEMMA2, activation_field="hidden_activation"),
    "gemma3_text": replace(_LLAMA, fusion=_GEMMA2, activation_field="hidden_activation"),
    "phi3": replace(
        _LLAMA, split_outputs={"self_attn.qkv_proj": ("query", "key_value", "key_value"), **_GATE_UP}
    ),
    "glm": replace(_LLAMA, split_outputs=_ATTENTION | _GATE_UP, fusion=_GLM),
    "glm4": replace(_LLAMA, split_outputs=_ATTENTION | _GATE_UP, fusion=_GLM4),
    "gpt2": Architecture(
        split_outputs={"attn.c_attn": ("query", "key_value", "key_value"), "mlp.c_fc": ("mlp",)},
        split_inputs={"attn.c_proj": "query", "mlp.c_proj": "mlp"},
        layers="h",
        attention="attn",
        activation_field="activation_function",
        transposes_weights=True,
    ),
}


def find_architecture(config: Mapping[str, Any], num_ranks: int, max_seq_len: int) -> Architecture:
    """The row for the contents of a config.json, or a `StartupError` that says what rules the model out."""
    if config.get("quantization_config"):
        raise StartupError(
            "The PyTorch engine cannot load a quantized checkpoint: use the unquantized model "
            "(with quantization=int8 on CPU), or engine=tensorrt."
        )
    if config.get("model_type") == "gemma3":  # served without its vision tower
        config = {"model_type": "gemma3_text", **config.get("text_config", {})}
    model_type = config.get("model_type")
    if model_type not in ARCHITECTURES:
        raise StartupError(
            f"The PyTorch engine cannot serve the architecture {model_type!r}; "
            f"it serves {', '.join(ARCHITECTURES)}."
        )
    if config.get("use_bidirectional_attention") or config.get("add_cross_attention"):
        raise StartupError("The PyTorch engine serves causal decoders only, and this model is not one.")
    num_kv_heads = (
        config.get("num_key_value_heads") or config.get("num_attention_heads") or config.get("n_head")
    )
    if num_kv_heads and num_ranks > num_kv_heads:
        raise StartupError(
            f"tensor_parallel_size={num_ranks} is more than the model's {num_kv_heads} key-value heads: "
            f"set it to {num_kv_heads} or less."
        )
    _check_rotary(config, max_seq_len)
    return ARCHITECTURES[model_type]


def _check_rotary(config: Mapping[str, Any], max_seq_len: int) -> None:
    """Two kinds of scaling change every position's angles once a sequence outgrows the trained length.

    That would void its cached keys, and transformers would apply the change to the whole batch.
    """
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for options in (rotary, *(value for value in rotary.values() if isinstance(value, dict))):
        kind = options.get("rope_type") or options.get("type")
        if kind != "dynamic" and "long_factor" not in options:
            continue
        limit = config.get("max_position_embeddings", max_seq_len)
        if kind != "dynamic":
            original = "original_max_position_embeddings"
            limit = config.get(original) or options.get(original) or limit
        if max_seq_len > limit:
            raise StartupError(
                f"The PyTorch engine serves {kind} rotary scaling up to the trained length only: "
                f"set max_seq_len={limit} or less."
            )
