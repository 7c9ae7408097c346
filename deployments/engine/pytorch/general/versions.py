"""What differs between transformers 4.57 and 5."""

from typing import Any


def rope_parameters(config: Any) -> dict[str, Any]:
    """In the form of transformers 5: one set of options, or one for each kind of layer."""
    if hasattr(config, "rope_parameters"):
        return config.rope_parameters
    options = config.rope_scaling or {}
    trained = getattr(config, "original_max_position_embeddings", config.max_position_embeddings)
    return {"rope_type": options.get("type"), "original_max_position_embeddings": trained} | options
