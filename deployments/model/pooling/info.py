"""Reads what every stage must agree on about an embedder or a reranker."""

import hashlib
from pathlib import Path

import msgspec

from stopline.deployments.messages import ModelInfo, Task
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.sizes import read_sizes
from stopline.deployments.model.pooling.config import read_pooler_config
from stopline.deployments.model.pooling.templates import choose_input_template
from stopline.deployments.model.tokenizer.loading import load_tokenizer

_NO_LENGTH = 2**31  # a tokenizer without a limit gives a huge one


def inspect_pooler(config: ModelConfig, folder: Path, task: Task) -> ModelInfo:
    """Raises `StartupError`."""
    pooler, tokenizer = read_pooler_config(config), load_tokenizer(config)
    choose_input_template(tokenizer, pooler, takes_pairs=task == "rerank")
    sizes = read_sizes(folder)
    most = sizes.context_length or _NO_LENGTH
    length = config.max_seq_len or min(pooler.max_length or tokenizer.model_max_length, most)
    if length >= _NO_LENGTH:
        raise StartupError("the model's files give no limit to an input's length: set max_seq_len")
    if length > most:
        raise StartupError(f"max_seq_len={length} is beyond the model's context length of {most}")
    vocabulary = tokenizer.get_vocab()
    return ModelInfo(
        identity=hashlib.sha256(msgspec.msgpack.encode([task, vocabulary], order="sorted")).hexdigest()[:16],
        max_seq_len=int(length),
        vocab_size=sizes.vocab_size or len(vocabulary),
        eos_token_ids=(),
        task=task,
    )
