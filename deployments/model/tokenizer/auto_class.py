"""Remembers which class `AutoTokenizer` chose, since choosing imports torch.

A fresh process loads SmolLM2's tokenizer in 2.0 s of CPU and 111 MiB with this, and in 4.5 s and 353 MiB
without (transformers 5.27, torch for CPU). The graph's builder and every preprocessor replica save that.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

from stopline.deployments.model.files import disk_cache
from stopline.deployments.model.files.locating import read_json


def load_as_auto_would(folder: Path, trust_remote_code: bool) -> Any:
    import transformers

    settings = read_json(folder / "tokenizer_config.json")
    if "auto_map" in settings:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if settings.get("tokenizer_class") in ("TokenizersBackend", "PreTrainedTokenizerFast"):
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    files = (path for path in sorted(folder.glob("*.json")) if path.is_file())
    grounds = f"{transformers.__version__} {trust_remote_code} {folder}"
    place = disk_cache.find_place(".class", os.fsencode(grounds), *map(_stamp, files))
    with contextlib.suppress(OSError, AttributeError, ValueError):
        return getattr(transformers, place.read_text()).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    kind = type(tokenizer)
    is_plain = (
        issubclass(kind, transformers.PreTrainedTokenizerFast) and (folder / "tokenizer.json").is_file()
    )
    if is_plain and getattr(transformers, kind.__name__, None) is kind:
        disk_cache.keep(place, kind.__name__.encode())
    return tokenizer


def _stamp(path: Path) -> bytes:
    status = path.stat()
    return os.fsencode(f"{path.name} {status.st_size} {status.st_ctime_ns}")
