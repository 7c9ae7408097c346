"""The architectures that the fused model knows, and how to cut and fuse each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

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
    fusion: Fusion
    activation_field: str = "hidden_act"  # of the config

    @property
    def projections(self) -> list[list[str]]:
        """The runs that share an input, in the order that a layer computes them."""
        qkv = [name for name, axes in self.split_outputs.items() if "mlp" not in axes]
        output, down = self.split_inputs
        return [qkv, [output], [name for name in self.split_outputs if name not in qkv], [down]]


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
}


def find_architecture(config: Mapping[str, Any], num_ranks: int, max_seq_len: int) -> Architecture | None:
    """The row for the contents of a config.json, unless something in them calls for the general model."""
    if config.get("model_type") == "gemma3":  # served without its vision tower
        config = {"model_type": "gemma3_text", **config.get("text_config", {})}
    num_kv_heads = config.get("num_key_value_heads") or config.get("num_attention_heads") or num_ranks
    is_causal = config.get("is_causal", True) and not config.get("use_bidirectional_attention")
    if not is_causal or num_ranks > num_kv_heads or not _has_fixed_rotary(config, max_seq_len):
        return None
    return ARCHITECTURES.get(config.get("model_type", ""))


def _has_fixed_rotary(config: Mapping[str, Any], max_seq_len: int) -> bool:
    """Two kinds of scaling change every position's angles once a sequence outgrows the trained length."""
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    limit = config.get("max_position_embeddings", max_seq_len)
    for options in (rotary, *(value for value in rotary.values() if isinstance(value, dict))):
        if "long_factor" in options:
            original = "original_max_position_embeddings"
            if max_seq_len > (config.get(original) or options.get(original) or limit):
                return False
        elif (options.get("rope_type") or options.get("type")) == "dynamic" and max_seq_len > limit:
            return False
    return True
