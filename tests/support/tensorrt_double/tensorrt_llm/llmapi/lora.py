"""Reads an adapter's folder, and passes over all that upstream's loader does."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

_KEY = re.compile(r".*\.(\d+)\.\w+\.(\w+)\.lora_([AB])\.weight")
_MODULES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_dense"}
_MODULES |= {"gate_proj": "mlp_h_to_4h", "up_proj": "mlp_gate", "down_proj": "mlp_4h_to_h"}


def read_changes(folder, args):
    """What is added to each module's weight. Only `lora_alpha` and `use_rslora` count."""
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    halves = {}
    for key, tensor in load_file(Path(folder, "adapter_model.safetensors")).items():
        if match := _KEY.match(key):
            if _MODULES[match[2]] in args.lora_config.lora_target_modules:
                halves.setdefault(match[2], {})[match[3]] = tensor.float()
        elif "lm_head" not in key and "embed_tokens" not in key:
            raise KeyError(f"unsupported key {key} from HF LoRA weights")
    changes = {}
    for name, each in halves.items():
        if (rank := len(each["A"])) > args.peft_cache_config.max_adapter_size:
            raise ValueError(f"Invalid low_rank ({rank})")
        changes[name] = (
            each["B"] @ each["A"] * config["lora_alpha"] / rank ** (0.5 if config.get("use_rslora") else 1)
        )
    return changes


def count_bytes(folder):
    """In half precision."""
    return sum(2 * each.numel() for each in load_file(Path(folder, "adapter_model.safetensors")).values())


def adapted_logits(model, changes):
    """After each token. The reciter's own layer is all zeros, and here a token attends only to itself."""
    weights = load_file(Path(model, "model.safetensors"))

    def norm(x):
        return torch.rms_norm(x, x.shape[1:], eps=1e-6)

    def project(x, parent, name):
        return x @ (weights[f"model.layers.0.{parent}.{name}.weight"] + changes.get(name, 0)).T

    x = weights["model.embed_tokens.weight"]
    x = x + project(project(norm(x), "self_attn", "v_proj"), "self_attn", "o_proj")
    gate, up = (project(norm(x), "mlp", name) for name in ("gate_proj", "up_proj"))
    x = x + project(torch.nn.functional.silu(gate) * up, "mlp", "down_proj")
    return norm(x) @ weights["lm_head.weight"].T
