"""Shrinks the default configuration of any of transformers' causal LMs, and fills the model with noise."""

import dataclasses
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

VOCAB_SIZE, MAX_SEQ_LEN = 131, 256
# Each size, and the fields that get it wherever a configuration has them.
_SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    MAX_SEQ_LEN: "max_position_embeddings n_positions max_seq_len max_target_positions",
    128: "d_inner mamba_d_ssm",
    96: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim dff intermediate_size_mlp "
    "dense_intermediate_size prefix_dense_intermediate_size",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim lru_width "
    "attention_hidden_size",
    40: "floor_scale attention_chunk_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size mamba_d_head mamba_headdim",
    24: "kv_lora_rank sliding_window sliding_window_size attention_window_size",
    16: "head_dim global_head_dim swa_head_dim v_head_dim qk_nope_head_dim kv_channels mamba_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input mamba_chunk_size "
    "chunk_size",
    8: "qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_num_heads laurel_rank",
    4: "num_hidden_layers n_layer num_layers n_layers encoder_layers decoder_layers "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads swa_num_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads mamba_n_heads "
    "linear_num_heads",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts "
    "num_experts_per_token linear_num_key_heads attn_layer_period expert_layer_period zero_expert_num",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset",
}
_SHARED = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOWER = {"num_hidden_layers": 1, "depth": 1, "num_blocks": 1, "hidden_size": 32, "intermediate_size": 32}
_TOWER |= {"mm_embed_dim": 32, "output_proj_dims": 32}
_BORROWED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
# What the sizes above leave inconsistent, or with only one kind of layer.
_PARTICULAR: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": _BORROWED_KEYS,
    "gemma4_text": _BORROWED_KEYS | {"enable_moe_block": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "longcat_flash": {"head_dim": 8},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(config_class: Any, **changes: Any) -> Any:
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    values = {name: size for name, size in _SHARED.items() if name in defaults}
    for name, default in defaults.items():
        if (
            name.endswith(("_token_id", "_token_index"))
            and isinstance(default, int)
            and default >= VOCAB_SIZE
        ):
            values[name] = 0 if name.startswith(("pad", "bos", "eos")) else VOCAB_SIZE + len(values)
    if "kv_lora_rank" in defaults:  # latent attention has a key for each head, and its own head sizes
        values.pop("head_dim", None)
        values["num_key_value_heads"] = values["num_attention_heads"]
    if "is_decoder" in defaults:
        values |= {"is_decoder": True, "is_encoder_decoder": False}
    for name, part_class in config_class.sub_configs.items():
        part = getattr(config_class(), name) if "Auto" in part_class.__name__ else part_class()
        if part is not None and name == "text_config":
            values[name] = shrink(type(part))
        elif part is not None and name == "vision_config":
            values[name] = type(part)(
                **{name: size for name, size in _TOWER.items() if hasattr(part, name)}
                | {"num_attention_heads": 2}
            )
    values |= _PARTICULAR.get(config_class.model_type, {}) | changes
    config = config_class(**values)
    if "layer_types" in defaults and "layer_types" not in values:
        # So few layers may not reach the end of the pattern.
        kinds = list(dict.fromkeys(config_class().layer_types or ()))
        if set(kinds) - set(config.layer_types or ()):
            config = config_class(**values, layer_types=list(islice(cycle(kinds), len(config.layer_types))))
    return config


@torch.no_grad()
def save_random_model(model_type: str, folder: Path, **changes: Any) -> None:
    """In bfloat16, with weights large enough for every layer to matter."""
    config = shrink(CONFIG_MAPPING[model_type], **changes)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    with torch.device("meta"):
        if (size := model_class(config).num_parameters()) > 30_000_000:
            raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape)
        parameter.copy_(
            noise * parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else parameter + noise * 0.1
        )
    model.to(torch.bfloat16).save_pretrained(folder)
