"""Reads, once, what every stage must agree on about the model."""

import hashlib
from typing import Annotated, Any

import msgspec

from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.dialect.learning.learn import learn_dialect
from stopline.deployments.model.files.locating import locate, read_json, takes_images
from stopline.deployments.model.files.sizes import read_sizes
from stopline.deployments.model.tokenizer.loading import AnyTokenizer, check_template, load_tokenizer
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary


def inspect_model(config: ModelConfig, context_length: int | None = None) -> ModelInfo:
    """Checks the settings against the model without its weights. Raises `StartupError`.

    `context_length` replaces the model's own.
    """
    folder = locate(config, weights=False)
    outer = read_json(folder / "config.json")
    architecture = outer | (outer.get("text_config") or {})
    tokenizer = load_tokenizer(config)
    check_template(tokenizer)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)

    sizes = read_sizes(folder)
    vocab_size = sizes.vocab_size or len(vocabulary.pieces)
    for token_id in config.eos_token_ids:
        if token_id >= vocab_size:
            raise StartupError(f"eos_token_ids has {token_id}, but the model's ids end at {vocab_size - 1}")
    generation = read_json(folder / "generation_config.json")
    eos_ids = set(config.eos_token_ids)
    for ids in (
        tokenizer.eos_token_id,
        *(each.get("eos_token_id") for each in (outer, architecture, generation)),
    ):
        eos_ids.update(each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int))
    special_ids = {vocabulary.spell(each): each for each in vocabulary.special_ids if vocabulary.piece(each)}
    eos_tokens = set(filter(str.strip, map(vocabulary.spell, eos_ids)))
    dialect = learn_dialect(tokenizer, special_ids, eos_tokens)
    eos_ids.update(special_ids[each] for each in dialect.ending_tokens)

    meaning = msgspec.msgpack.encode([vocab_size, vocabulary.pieces, sorted(vocabulary.special_ids)])
    return ModelInfo(
        identity=hashlib.sha256(meaning).hexdigest()[:16],
        max_seq_len=_choose_max_seq_len(config.max_seq_len, context_length or sizes.context_length),
        vocab_size=vocab_size,
        eos_token_ids=tuple(sorted(i for i in eos_ids if 0 <= i < vocab_size)),
        dialect=dialect,
        takes_images=takes_images(config, folder),
        sampling_defaults=_read_sampling_defaults(generation) if config.use_generation_config else {},
        tokenizer_info=_describe_tokenizer(tokenizer),
    )


def _describe_tokenizer(tokenizer: AnyTokenizer) -> dict[str, str | None]:
    values = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    template = tokenizer.chat_template
    values["chat_template"] = template.get("default") if isinstance(template, dict) else template
    return {name: None if value is None else str(value) for name, value in values.items()}


class _GenerationConfig(msgspec.Struct):
    do_sample: bool | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None


def _read_sampling_defaults(generation: dict[str, Any]) -> dict[str, int | float]:
    try:
        values = msgspec.structs.asdict(msgspec.convert(generation, _GenerationConfig))
    except msgspec.ValidationError as error:
        raise StartupError(
            f"use_generation_config is set, but generation_config.json is wrong: {error}"
        ) from None
    if values.pop("do_sample") is False:
        values["temperature"] = 0.0
    # A top_k of -1 is none.
    return {name: max(value, 0) for name, value in values.items() if value is not None}


def _choose_max_seq_len(setting: int | None, context_length: int | None) -> int:
    if setting and context_length and setting > context_length:
        raise StartupError(f"max_seq_len={setting} is beyond the model's context length of {context_length}")
    if length := setting or context_length:
        return length
    raise StartupError("the model's config.json gives no context length: set max_seq_len")
