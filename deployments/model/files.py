"""Finds a model's files, in a folder or on the hub. Imports neither torch nor transformers."""

import hashlib
import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import tqdm

from stopline.deployments.config import ModelConfig
from stopline.deployments.errors import StartupError

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken"]
_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
_NUM_SAMPLES, _SAMPLE_BYTES = 256, 4096


class _HiddenBar(tqdm):
    """Every process looks for the small files, and each look would print a bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def locate(config: ModelConfig, *, weights: bool) -> Path:
    """The folder with the model's configuration and, if asked, its safetensors."""
    folder = _fetch("model", config.model, config.revision, _small_files(config))
    if not (folder / "config.json").is_file():
        raise StartupError(f"model {config.model!r} has no config.json")
    if weights:
        names = _weight_names(folder)
        if not all((folder / name).is_file() for name in names):
            _fetch("model", config.model, resolved_revision(config, folder), names, bar=None)
        for name in names:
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
    return _fetch("tokenizer", str(config.tokenizer), None, _small_files(config))


def resolved_revision(config: ModelConfig, folder: Path) -> str | None:
    """The commit of the hub snapshot that `locate` gave, or None if the model is a folder."""
    return None if Path(config.model).expanduser().is_dir() else folder.name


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
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    return content


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _small_files(config: ModelConfig) -> list[str]:
    return [*_SMALL_FILES, "*.py"] if config.trust_remote_code else _SMALL_FILES


def _weight_names(folder: Path) -> list[str]:
    """Repositories often hold the same weights twice, so take only what transformers would load."""
    shards = read_json(folder / _WEIGHT_INDEX).get("weight_map")
    return sorted(set(shards.values())) if shards and not (folder / _WEIGHTS).is_file() else [_WEIGHTS]


def _fetch(setting: str, name: str, revision: str | None, patterns: list[str], bar: Any = _HiddenBar) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"{setting} {name!r} is not a folder")
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=bar
            )
        )
    except HFValidationError:
        problem = "is neither a folder nor a hub id"
    except GatedRepoError:
        problem = "is gated: accept its terms on the hub and set HF_TOKEN"
    except RepositoryNotFoundError:
        problem = "is neither a folder nor on the hub: check the spelling, or set HF_TOKEN if it is private"
    except RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except LocalEntryNotFoundError:
        problem = "is not a folder, not cached and not to be had from the hub: check the name and the network"
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
        problem = f"could not be downloaded: {one_line(error)}"
    raise StartupError(f"{setting} {name!r} {problem}")
