"""The sizes that a model's config.json gives, or leaves to transformers' defaults."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.locating import read_json

# In order of trust: the later names appear beside the earlier with other meanings.
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "model_max_length")


class Sizes(NamedTuple):
    vocab_size: int | None
    context_length: int | None


def read_sizes(folder: Path) -> Sizes:
    """Asks transformers only if the file is silent, since that import takes seconds."""
    outer = read_json(folder / "config.json")
    written = _find_sizes((outer | (outer.get("text_config") or {})).get)
    if all(written):
        return written
    from transformers import CONFIG_MAPPING, AutoConfig

    if outer.get("model_type") not in CONFIG_MAPPING:
        return written
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except Exception as error:  # whatever a bad value happens to break
        raise StartupError(f"transformers cannot read {folder / 'config.json'}: {one_line(error)}") from None
    defaults = _find_sizes(lambda name: getattr(config, name, None))
    return Sizes(written.vocab_size or defaults.vocab_size, written.context_length or defaults.context_length)


def _find_sizes(get: Callable[[str], Any]) -> Sizes:
    length = next((value for value in map(get, _LENGTH_KEYS) if value and value > 0), None)
    rope = get("rope_scaling") or get("rope_parameters") or {}
    if length and rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
        # Users turn YaRN on by adding it to a config whose length they leave as it was.
        length = max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return Sizes(get("padded_vocab_size") or get("vocab_size"), length)
