"""The vocabulary that sampling rules need, kept so that a rank gets it without importing transformers."""

import contextlib
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import msgspec
from tokenizers import Tokenizer

from stopline.deployments import stash
from stopline.deployments.config import ModelConfig
from stopline.deployments.model.files import locate_tokenizer
from stopline.deployments.model.tokenizer import encode_text, load_tokenizer
from stopline.deployments.model.vocabulary import Vocabulary

_SUFFIXES = {".json", ".txt", ".model", ".tiktoken", ".py"}  # of the files that a tokenizer is made from


class _Kept(msgspec.Struct):
    pieces: list[bytes]
    special_ids: frozenset[int]
    strips_first_space: bool
    backend: str  # the `tokenizers` library's JSON


def load_vocabulary(config: ModelConfig) -> Vocabulary:
    """With its encoder. A tokenizer that is Python code cannot be kept, and is loaded each time."""
    place = _find_place(config)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        kept = msgspec.msgpack.decode(place.read_bytes(), type=_Kept)
        bare = SimpleNamespace(backend_tokenizer=Tokenizer.from_str(kept.backend))
        return Vocabulary(kept.pieces, kept.special_ids, kept.strips_first_space, partial(encode_text, bare))
    tokenizer = load_tokenizer(config)
    found = Vocabulary.from_tokenizer(tokenizer)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        kept = _Kept(found.pieces, found.special_ids, found.strips_first_space, backend.to_str())
        stash.keep(place, msgspec.msgpack.encode(kept))
    return replace(found, encode=partial(encode_text, tokenizer))


def _find_place(config: ModelConfig) -> Path:
    folders = (locate_tokenizer(config), Path(__file__).parent)
    paths = [path for folder in folders for path in sorted(folder.iterdir()) if path.suffix in _SUFFIXES]
    settings = (version("transformers"), version("tokenizers"), config.trust_remote_code)
    contents = (path.read_bytes() for path in paths if path.is_file())
    return stash.find_place(".msgpack", repr(settings).encode(), *contents)
