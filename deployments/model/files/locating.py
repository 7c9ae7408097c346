"""Finds a model's files, in a folder or on the hub. Imports neither torch nor transformers."""

import fnmatch
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.hub import Snapshot, open_snapshot

# sentence-transformers takes the first of these that says anything.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_MODULES = "modules.json"  # sentence-transformers' list of what follows the model
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", _MODULES),
    *("quantize_config.json", "quant_config.json", "hf_quant_config.json"),
    *(*_PROCESSOR_FILES, "video_preprocessor_config.json"),
)
_TOKENIZER_FILES = (
    *(
        "config.json",
        "tokenizer_config.json",
        "tokenizer.json",
        "special_tokens_map.json",
        "added_tokens.json",
    ),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
)
_VOCABULARIES = (  # which a tokenizer.json replaces
    *("vocab.json", "merges.txt", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model"),
)
# Where the files can be listed, these find the ones with unusual names as well.
_VOCABULARY_PATTERNS = ("*.model", "*.model.v*", "*.tiktoken", "*.codes")
_SMALL_PATTERNS = ("*.json", "*.txt", "*.jinja", *_VOCABULARY_PATTERNS)
_CODE_MAPS = ("config.json", "tokenizer_config.json", *_PROCESSOR_FILES)
_CLASS_IN_MODULE = re.compile(r'"(\w+)\.\w+"')
_SIBLING_IMPORT = re.compile(r"^\s*from \.(?: import )?(\w+)", re.MULTILINE)
_QUOTED_FILE = re.compile(r"""["']([\w.-]+\.(?:json|txt|model|tiktoken))["']""")
_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/")


def locate(config: ModelConfig, *, weights: bool) -> Path:
    """The folder with the model's configuration and, if asked, its safetensors."""
    snapshot = open_model(config)
    folder = snapshot.folder
    if weights:
        snapshot.fetch(_module_files(folder, _WEIGHTS))
        snapshot.fetch(_weight_names(folder), are_needed=True)
        if not all((folder / name).is_file() for name in _weight_names(folder)):
            snapshot.fetch([_WEIGHTS])  # a quantized copy often keeps its original's index
        _check_contents(folder, list_weight_files(folder))
        for name in _weight_names(folder):
            if not (folder / name).is_file():
                reason = "weights must be safetensors" if name == _WEIGHTS else f"{_WEIGHT_INDEX} names it"
                if snapshot.local_path:
                    reason += ". The machine that builds the graph needs them too, to pin them"
                raise StartupError(f"model {config.model!r} has no {name}: {reason}")
    return folder


def locate_tokenizer(config: ModelConfig) -> Path:
    return open_tokenizer(config).folder


def open_model(config: ModelConfig) -> Snapshot:
    """With all but the weights fetched."""
    snapshot = open_snapshot("model", config.model, config.revision, ["config.json"])
    check_content(snapshot.folder / "config.json")
    if not (snapshot.folder / "config.json").is_file():
        raise StartupError(f"model {config.model!r} has no config.json")
    _fetch_small_files(snapshot, config.trust_remote_code)
    _check_contents(snapshot.folder, list_model_files(snapshot, config.trust_remote_code))
    return snapshot


def open_tokenizer(config: ModelConfig) -> Snapshot:
    """`revision` belongs to the model. Another repository has its own after an `@`."""
    if has_separate_tokenizer(config):
        marks = ["tokenizer_config.json", "tokenizer.json", "config.json"]
        snapshot = open_snapshot("tokenizer", str(config.tokenizer), None, marks, payload="tokenizer*")
        _fetch_small_files(snapshot, config.trust_remote_code)
    else:
        snapshot = open_model(config)
    names = list_tokenizer_files(snapshot, config.trust_remote_code)
    is_replaced = (snapshot.folder / "tokenizer.json").is_file() and not config.trust_remote_code
    _check_contents(snapshot.folder, _TOKENIZER_FILES if is_replaced else names)
    return snapshot


def has_separate_tokenizer(config: ModelConfig) -> bool:
    return config.tokenizer not in (None, config.model)


def list_model_files(snapshot: Snapshot, trust_remote_code: bool) -> list[str]:
    """The names that bear on the model if they are there, its weights and tokenizer aside."""
    names = [*_MODEL_FILES, *_module_files(snapshot.folder, "config.json")]
    if read_modules(snapshot.folder):
        names += [*TRANSFORMER_CONFIGS, "config_sentence_transformers.json"]
    return names + _list_code(snapshot) if trust_remote_code else names


def list_tokenizer_files(snapshot: Snapshot, trust_remote_code: bool) -> list[str]:
    patterns = (*_VOCABULARY_PATTERNS, "additional_chat_templates/*.jinja")
    found = (path.relative_to(snapshot.folder) for each in patterns for path in snapshot.folder.glob(each))
    names = [*_TOKENIZER_FILES, *_VOCABULARIES, *sorted(map(str, found))]
    return names + _list_code(snapshot) if trust_remote_code else names


def list_weight_files(folder: Path) -> list[str]:
    index = [] if (folder / _WEIGHTS).is_file() else [_WEIGHT_INDEX]
    return sorted({_WEIGHTS, *index, *_weight_names(folder), *_module_files(folder, _WEIGHTS)})


def check_content(path: Path) -> None:
    """Raises `StartupError` for what only stands in for a file. A missing one passes."""
    if path.is_symlink() and not path.exists():
        raise StartupError(f"{path} is a link to a missing file: copy the folder with `cp -rL`")
    try:
        is_pointer = path.is_file() and path.stat().st_size < 1024 and _LFS_POINTER.match(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    if is_pointer:
        raise StartupError(f"{path} is only a git-lfs pointer: install git-lfs, and run `git lfs pull` there")


def takes_images(config: ModelConfig, folder: Path) -> bool:
    """Whether the model has a vision tower and a processor for it, and the operator wants them used."""
    has_processor = any((folder / name).is_file() for name in _PROCESSOR_FILES)
    has_tower = isinstance(read_json(folder / "config.json").get("vision_config"), dict)
    return has_processor and has_tower and not config.language_model_only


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
    check_content(path)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from None


def _check_contents(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        check_content(folder / name)


def _fetch_small_files(snapshot: Snapshot, trust_remote_code: bool) -> None:
    patterns = (*_SMALL_PATTERNS, "*.py") if trust_remote_code else _SMALL_PATTERNS
    on_top = [name for name in snapshot.listing or () if "/" not in name]
    listed = (name for each in patterns for name in fnmatch.filter(on_top, each))
    snapshot.fetch([*_MODEL_FILES, *_TOKENIZER_FILES, *_VOCABULARIES, _WEIGHT_INDEX, *listed])
    snapshot.fetch(list_model_files(snapshot, trust_remote_code))  # those that the first ones name


def _list_code(snapshot: Snapshot) -> list[str]:
    """Fetches the modules that the configuration names, those that they import, and the files they name."""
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
    return sorted(seen)


def _module_files(folder: Path, name: str) -> list[str]:
    return [f"{module['path']}/{name}" for module in read_modules(folder) if module["path"]]


def _weight_names(folder: Path) -> list[str]:
    """Repositories often hold the same weights twice, so take only what transformers would load."""
    shards = read_json(folder / _WEIGHT_INDEX).get("weight_map")
    return sorted(set(shards.values())) if shards and not (folder / _WEIGHTS).is_file() else [_WEIGHTS]
