"""What a token takes in the library's KV cache, worked out as the library does from the model's files."""

import math
from pathlib import Path

from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import read_json


def count_token_bytes(folder: Path, engine: TensorRTConfig) -> int:
    """On the fullest rank. Where the files leave doubt it errs high, so that a cap holds."""
    outer = read_json(folder / "config.json")
    config = outer | (outer.get("text_config") or {})
    try:
        num_layers = config["num_hidden_layers"]
        if config.get("kv_lora_rank"):  # every rank holds the whole latent
            width = config["kv_lora_rank"] + config["qk_rope_head_dim"]
        else:
            num_heads = config.get("num_key_value_heads") or config["num_attention_heads"]
            num_shards = 1 if engine.has_attention_dp else engine.tensor_parallel_size
            head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            width = 2 * math.ceil(num_heads / num_shards) * head_size
    except (KeyError, TypeError):
        raise StartupError(
            "kv_cache_memory needs the attention's sizes, which this model's config.json does not give: "
            "set kv_cache_fraction instead"
        ) from None
    kinds = config.get("layer_types") or ()
    num_attending = sum(kind.endswith("attention") and kind != "linear_attention" for kind in kinds)
    num_attending = num_attending or config.get("hybrid_override_pattern", "").count("*") or num_layers
    num_held = min(num_attending, math.ceil(num_layers / engine.pipeline_parallel_size))
    if engine.speculative_config:  # a draft head's layers are in the same pool
        num_held += config.get("num_nextn_predict_layers") or 1
    stored = (read_json(folder / "hf_quant_config.json").get("quantization") or {}).get("kv_cache_quant_algo")
    dtype = config.get("dtype") or config.get("torch_dtype") if engine.dtype == "auto" else engine.dtype
    value_bytes = 1 if engine.kv_cache_dtype == "fp8" or stored else 4 if dtype == "float32" else 2
    return int(num_held * width * value_bytes)
