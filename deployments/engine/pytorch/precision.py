"""Which models float16 cannot hold. Imports no torch."""

from collections.abc import Mapping
from typing import Any

# Their activations pass 65,504. Nothing in a model's files says so, and a short prompt may not show it.
_OVERFLOWING_FAMILIES = ("gemma2", "gemma3", "gemma4", "glm4", "plamo2")


def overflows_float16(config: Mapping[str, Any]) -> bool:
    """`config` is the contents of a config.json."""
    return any(
        str(part.get("model_type")).startswith(_OVERFLOWING_FAMILIES)
        for part in (config, config.get("text_config") or {})
    )
