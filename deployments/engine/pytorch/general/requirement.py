"""What the PyTorch engine needs of transformers, checked before a load would fail. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from stopline.deployments.engine.pytorch.fused.architectures import ARCHITECTURES
from stopline.deployments.engine.pytorch.general.versions import has_transformers_5, transformers_version
from stopline.deployments.messages.errors import StartupError


def check_transformers(config: Mapping[str, Any], is_plain: bool) -> None:
    """`config` is the contents of a config.json. `is_plain` means floats on CPU, with no images."""
    model_type = config.get("model_type")
    if is_plain and model_type in (*ARCHITECTURES, "gemma3"):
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
