"""An update takes only tensors from a checkpoint, so its config.json must describe the served model."""

import re
from pathlib import Path
from typing import Any

from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import read_json

# What trainers and transformers' releases rewrite, with no bearing on what the tensors compute.
_BOOKKEEPING = re.compile(
    r"_.*|.*(dtype|version|_token_id|dropout.*|pdrop|loss_coef)|architectures|auto_map|use_cache"
    r"|gradient_checkpointing|output_.*|return_dict|id2label|label2id|initializer_range"
)
_ROTARY = ("rope_parameters", "rope_scaling")  # transformers 5 gathers in the first what 4 had spread out


def check_same_model(served: Path, other: Path) -> None:
    """Raises `StartupError`. Releases differ in the defaults that they write, so absent keys pass."""
    ours, theirs = _flatten(read_json(served)), _flatten(read_json(other))
    for key in sorted(ours.keys() & theirs.keys(), key=lambda key: (key != "model_type", key)):
        if ours[key] != theirs[key]:
            raise StartupError(
                f"{other} has {key}={str(theirs[key])[:80]}, but the served model has {ours[key]}: "
                "an update changes only the weights"
            )


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {"rope_type": "default", "quantization_config.quant_method": None}
    pending = [("", config)]
    while pending:
        prefix, values = pending.pop()
        for key, value in values.items():
            if key in _ROTARY and isinstance(value, dict):
                pending.append((prefix, {"rope_type" if k == "type" else k: v for k, v in value.items()}))
            elif value is None or _BOOKKEEPING.fullmatch(key):
                continue
            elif isinstance(value, dict):
                pending.append((f"{prefix}{key}.", value))
            else:
                flat[prefix + key] = value
    return flat
