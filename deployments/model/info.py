"""Reads, once, what every stage must agree on about the model."""

import hashlib
from typing import Any

import msgspec

from stopline.deployments.config import ModelConfig
from stopline.deployments.errors import StartupError
from stopline.deployments.messages import ModelInfo
from stopline.deployments.model.files import locate, read_json, resolved_revision
from stopline.deployments.model.template import check_template, find_turn_closers
from stopline.deployments.model.tokenizer import load_tokenizer
from stopline.deployments.model.vocabulary import Vocabulary

# In order of trust: the later names appear beside the earlier with other meanings.
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "model_max_length")


def inspect_model(config: ModelConfig) -> ModelInfo:
    """Checks the settings against the model without its weights. Raises `StartupError`."""
    folder = locate(config, weights=False)
    outer = read_json(folder / "config.json")
    architecture = outer | (outer.get("text_config") or {})
    tokenizer = load_tokenizer(config)
    check_template(tokenizer)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)

    vocab_size = (
        architecture.get("padded_vocab_size") or architecture.get("vocab_size") or len(vocabulary.pieces)
    )
    for token_id in config.eos_token_ids:
        if token_id >= vocab_size:
            raise StartupError(f"eos_token_ids has {token_id}, but the model's ids end at {vocab_size - 1}")
    named = [
        source.get("eos_token_id")
        for source in (outer, architecture, read_json(folder / "generation_config.json"))
    ]
    eos_ids: set[int | None] = {*config.eos_token_ids, *find_turn_closers(tokenizer, vocabulary)}
    for ids in (tokenizer.eos_token_id, *named):
        eos_ids.update(ids if isinstance(ids, list) else [ids])

    meaning = msgspec.msgpack.encode([vocab_size, vocabulary.pieces, sorted(vocabulary.special_ids)])
    return ModelInfo(
        identity=hashlib.sha256(meaning).hexdigest()[:16],
        revision=resolved_revision(config, folder),
        max_seq_len=_choose_max_seq_len(config.max_seq_len, _context_length(architecture)),
        vocab_size=vocab_size,
        eos_token_ids=tuple(sorted(i for i in eos_ids if isinstance(i, int) and 0 <= i < vocab_size)),
    )


def _context_length(architecture: dict[str, Any]) -> int | None:
    length = next((architecture[key] for key in _LENGTH_KEYS if architecture.get(key)), None)
    rope = architecture.get("rope_scaling") or architecture.get("rope_parameters") or {}
    if length and rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
        # Users turn YaRN on by adding it to a config whose length they leave as it was.
        return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length


def _choose_max_seq_len(setting: int | None, context_length: int | None) -> int:
    if setting and context_length and setting > context_length:
        raise StartupError(f"max_seq_len={setting} is beyond the model's context length of {context_length}")
    if length := setting or context_length:
        return length
    raise StartupError("the model's config.json gives no context length: set max_seq_len")
