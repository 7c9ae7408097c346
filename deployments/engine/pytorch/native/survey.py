"""Builds transformers' model without weights, and reads a `Blueprint` off it. As a program, prints that."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModel

from stopline.deployments.engine.pytorch.attention import Scoring
from stopline.deployments.engine.pytorch.native.architectures import ARCHITECTURES
from stopline.deployments.engine.pytorch.native.blueprint import Arithmetic, Blueprint
from stopline.deployments.errors import StartupError, one_line


def _report_scoring(module: Any, query: Tensor, *_: Any, scorings: list[Scoring], **options: Any) -> Any:
    scorings.append(Scoring(options["scaling"], options.get("sliding_window"), options.get("softcap")))
    return query.transpose(1, 2), None


def _build_empty_model(folder: Path) -> Any:
    """The bare decoder."""
    AttentionInterface.register("stopline_survey", _report_scoring)
    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = whole.get_text_config()
        # The head belongs to the whole model, and so does the say in whether it is tied.
        config.tie_word_embeddings = getattr(whole, "tie_word_embeddings", config.tie_word_embeddings)
        with torch.device("meta"):
            model = AutoModel.from_config(
                config, attn_implementation="stopline_survey", trust_remote_code=False
            )
    except Exception as error:  # whatever a bad value happens to break
        raise StartupError(f"transformers cannot build the model in {folder}: {one_line(error)}") from error
    for name, child in list(model.named_children()):
        if name.startswith("rotary_emb"):  # its frequencies are computed, not loaded
            model.set_submodule(name, type(child)(child.config))
    return model.eval()


def survey(folder: Path) -> Blueprint:
    model = _build_empty_model(folder)
    config = model.config
    embedding = model.get_input_embeddings().weight
    return Blueprint(
        config=json.loads(config.to_json_string(use_diff=False)),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        is_tied=config.tie_word_embeddings,
        embedding=next(name for name, tensor in model.named_parameters() if tensor is embedding),
        shapes={name: list(tensor.shape) for name, tensor in model.named_parameters()},
        arithmetic=_observe_arithmetic(model),
    )


def _observe_arithmetic(model: Any) -> Arithmetic:
    config = model.config
    rotaries = [_find_rotary(model, index) for index in range(len(model.layers))]
    scorings: list[Scoring] = []
    # Each architecture has its own rules for windows and caps, so let its code say.
    hidden = torch.empty(1, 1, config.hidden_size, device="meta", dtype=model.dtype)
    turns = hidden.new_empty(1, 1, 2 * (len(rotaries[0]) - 1))
    for layer in model.layers:
        layer.self_attn(hidden, position_embeddings=(turns, turns), attention_mask=None, scorings=scorings)
    activation = getattr(config, ARCHITECTURES[config.model_type].activation_field)
    return Arithmetic(activation, config.rms_norm_eps, scorings, rotaries)


def _find_rotary(model: Any, layer: int) -> tuple[float, ...]:
    """Gemma 3 has one for each kind of layer: in one module since transformers 5, in two before."""
    rotary, prefix = model.rotary_emb, ""
    if not hasattr(rotary, "inv_freq"):
        prefix = f"{model.config.layer_types[layer]}_"
    elif hasattr(model, "rotary_emb_local") and model.layers[layer].self_attn.is_sliding:
        rotary = model.rotary_emb_local
    return getattr(rotary, f"{prefix}attention_scaling"), *getattr(rotary, f"{prefix}inv_freq").tolist()


if __name__ == "__main__":
    try:
        print(msgspec.json.encode(survey(Path(sys.argv[1]))).decode())
    except StartupError as error:
        sys.exit(str(error))
