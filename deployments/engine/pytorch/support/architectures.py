"""The architectures whose layers the fused stack computes."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Architecture:
    """How a pre-norm layer with rotary attention and a gated MLP differs from Llama's.

    Modules are named from the decoder layer.
    """

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None
    norm_offset: float = 0.0  # added to every norm's weight
    scales_embedding: bool = False  # by the root of the hidden size
    interleaves_rotary: bool = False  # pairs neighbours, not the two halves
    has_experts: bool = False  # in some layers or all, behind a router that takes the top of a softmax
    activation_field: str = "hidden_act"  # of the config


_LLAMA = Architecture()
_GEMMA = Architecture(norm_offset=1.0, scales_embedding=True)
_GEMMA2 = replace(
    _GEMMA,
    before_mlp="pre_feedforward_layernorm",
    after_attention="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
    activation_field="hidden_activation",
)
_GLM = Architecture(gate_up=("mlp.gate_up_proj",), interleaves_rotary=True)

# By the `model_type` of the text model's config.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_moe": Architecture(has_experts=True),
    "mixtral": Architecture(has_experts=True),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
    "phi3": Architecture(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
    "glm": _GLM,
    "glm4": replace(_GLM, after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
}
