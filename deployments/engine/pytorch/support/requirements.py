"""What a model needs of transformers and of the precision, checked before a load would fail."""

from collections.abc import Mapping
from typing import Any

from stopline.deployments.engine.pytorch.support.architectures import ARCHITECTURES
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.transformers_compat import (
    has_transformers_5,
    transformers_version,
)

# Their activations pass 65,504. Nothing in a model's files says so, and a short prompt may not show it.
_OVERFLOWING_FAMILIES = ("gemma2", "gemma3", "gemma4", "glm4", "plamo2")


def overflows_float16(config: Mapping[str, Any]) -> bool:
    """`config` is the contents of a config.json."""
    return any(
        str(part.get("model_type")).startswith(_OVERFLOWING_FAMILIES)
        for part in (config, config.get("text_config") or {})
    )


def check_transformers(config: Mapping[str, Any], is_plain: bool) -> None:
    """`config` is the contents of a config.json. `is_plain` means floats on CPU, with no images."""
    model_type = config.get("model_type")
    dense = [name for name, architecture in ARCHITECTURES.items() if not architecture.has_experts]
    if is_plain and model_type in (*dense, "gemma3"):
        return
    if not has_transformers_5():
        raise StartupError(
            f"The PyTorch engine needs transformers 5 for this model, and {transformers_version()} is "
            "installed: upgrade it, or set rank_python to a Python that has it."
        )
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        raise StartupError(
            f"The PyTorch engine cannot serve the architecture {model_type!r}, "
            f"which transformers {transformers_version()} does not have."
        )
