"""Finds a model's files, in a folder or on the hub. Imports neither torch nor transformers."""

import fnmatch
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from stopline.deployments.config import ModelConfig
from stopline.deployments.errors import StartupError
from stopline.deployments.errors import one_line as one_line
from stopline.deployments.model.hub import Snapshot, open_snapshot

_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_MODULES = "modules.json"  # sentence-transformers' list of what follows the model
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_SMALL_FILES = (
    *("config.json", "generation_config.json", _WEIGHT_INDEX),
    *("quantize_config.json", "quant_config.json", "hf_quant_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    *(*_PROCESSOR_FILES, "video_preprocessor_config.json"),
    *(_MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"),
)
# Where the hub lists its files, these find the ones with unusual names as well.
_SMALL_PATTERNS = ("*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken")
_CODE_MAPS = ("config.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json")
_CLASS_IN_MODULE = re.compile(r'"(\w+)\.\w+"')
_SIBLING_IMPORT = re.compile(r"^\s*from \.(?: import )?(\w+)", re.MULTILINE)
_QUOTED_FILE = re.compile(r"""["']([\w.-]+\.(?:json|txt|model|tiktoken))["']""")
_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096


def locate(config: ModelConfig, *, weights: bool) -> Path:
    """The folder with the model's configuration and, if asked, its safetensors."""
    snapshot = open_snapshot("model", config.model, config.revision, ["config.json"])
    folder = snapshot.folder
    if not (folder / "config.json").is_file():
        raise StartupError(f"model {config.model!r} has no config.json")
    _fetch_small_files(snapshot, config.trust_remote_code)
    if weights:
        snapshot.fetch([*_weight_names(folder), *_module_files(folder, _WEIGHTS)])
        if not all((folder / name).is_file() for name in _weight_names(folder)):
            snapshot.fetch([_WEIGHTS])  # a quantized copy often keeps its original's index
        for name in _weight_names(folder):
            if not (folder / name).is_file():
                raise StartupError(
                    f"model {config.model!r} has no {name} here: weights must be safetensors, "
                    "and a hub model needs the network once"
                )
    return folder


def locate_tokenizer(config: ModelConfig) -> Path:
    """The tokenizer's folder. `revision` belongs to the model, so another repository's is not pinned."""
    if config.tokenizer in (None, config.model):
        return locate(config, weights=False)
    marks = ["tokenizer_config.json", "tokenizer.json", "config.json"]
    snapshot = open_snapshot("tokenizer", str(config.tokenizer), None, marks)
    _fetch_small_files(snapshot, config.trust_remote_code)
    return snapshot.folder


def resolved_revision(config: ModelConfig, folder: Path) -> str | None:
    """The commit of the hub snapshot that `locate` gave, or None if the model is a folder."""
    return None if Path(config.model).expanduser().is_dir() else folder.name


def takes_images(config: ModelConfig, folder: Path) -> bool:
    """Whether the model has a vision tower and a processor for it, and the operator wants them used."""
    has_processor = any((folder / name).is_file() for name in _PROCESSOR_FILES)
    has_tower = isinstance(read_json(folder / "config.json").get("vision_config"), dict)
    return has_processor and has_tower and not config.language_model_only


def fingerprint_weights(folder: Path) -> str:
    return fingerprint_files([folder / name for name in _weight_names(folder)])


def fingerprint_files(paths: list[Path]) -> str:
    """Tells checkpoints apart by their sizes and evenly spaced samples, without reading them whole."""
    digest = hashlib.sha256()
    for path in paths:
        if not path.is_file():
            continue
        size = path.stat().st_size
        digest.update(f"{path.name}:{size}:".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's JSON files. Most are optional, so a missing one is empty."""
    content = _parse(path) if path.is_file() else {}
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    return content


def read_modules(folder: Path) -> list[dict[str, Any]]:
    """The steps of a sentence-transformers checkpoint, each with its `type` and `path`. Others have none."""
    path = folder / _MODULES
    modules = _parse(path) if path.is_file() else []
    if not isinstance(modules, list) or not all(
        isinstance(module, dict) and all(isinstance(module.get(key), str) for key in ("type", "path"))
        for module in modules
    ):
        raise StartupError(f"cannot read {path}: it is not a list of modules, each with a type and a path")
    return modules


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from None


def _fetch_small_files(snapshot: Snapshot, trust_remote_code: bool) -> None:
    if snapshot.repository is None:
        return
    patterns = (*_SMALL_PATTERNS, "*.py") if trust_remote_code else _SMALL_PATTERNS
    on_top = [name for name in snapshot.listing or () if "/" not in name]
    snapshot.fetch([*_SMALL_FILES, *(name for each in patterns for name in fnmatch.filter(on_top, each))])
    snapshot.fetch(_module_files(snapshot.folder, "config.json"))
    if trust_remote_code and snapshot.listing is None:
        _fetch_code(snapshot)


def _fetch_code(snapshot: Snapshot) -> None:
    """The modules that the configuration names, those that they import, and the files that they name."""
    maps = json.dumps([read_json(snapshot.folder / name).get("auto_map") for name in _CODE_MAPS])
    pending, seen = {f"{module}.py" for module in _CLASS_IN_MODULE.findall(maps)}, set[str]()
    while pending:
        snapshot.fetch(pending)
        seen |= pending
        paths = [snapshot.folder / name for name in pending if name.endswith(".py")]
        code = "\n".join(path.read_text("utf-8", "replace") for path in paths if path.is_file())
        pending = {
            *(f"{name}.py" for name in _SIBLING_IMPORT.findall(code)),
            *_QUOTED_FILE.findall(code),
        } - seen


def _module_files(folder: Path, name: str) -> list[str]:
    return [f"{module['path']}/{name}" for module in read_modules(folder) if module["path"]]


def _weight_names(folder: Path) -> list[str]:
    """Repositories often hold the same weights twice, so take only what transformers would load."""
    shards = read_json(folder / _WEIGHT_INDEX).get("weight_map")
    return sorted(set(shards.values())) if shards and not (folder / _WEIGHTS).is_file() else [_WEIGHTS]
