"""Checks and pins a checkpoint that a caller names, before any group stops for it."""

import hashlib
import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from stopline.deployments.engine.weights.configs import check_same_model
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.control import Weights
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.digests import SAMPLED, digest_files
from stopline.deployments.model.files.locating import check_content, list_weight_files, locate, read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MOST_TO_DIGEST_WHOLE = 2**26  # every group does it for each update, twice
_SLAB_ELEMENTS = 2**18
# Each format's bits, and those of its infinity. Without the sign, every NaN's are above them.
_FLOATS: dict[str, tuple[type[np.unsignedinteger[Any]], int]] = {
    "F32": (np.uint32, 0x7F800000),
    "BF16": (np.uint16, 0x7F80),
    "F16": (np.uint16, 0x7C00),
}


class WeightsChangedError(StartupError):
    """A checkpoint's files are no longer those that were checked."""


def inspect_checkpoint(
    model_path: str, version: str | None, roots: Sequence[str], model: ModelConfig, info: ModelInfo
) -> Weights:
    """Raises `StartupError`. Without a `version`, the weights are named by their fingerprint."""
    real_roots = [Path(os.path.realpath(Path(root).expanduser())) for root in roots]
    folder = _find_folder(model_path, real_roots)
    for name in (_INDEX, "config.json", "modules.json"):
        _check_inside(folder, name, real_roots)
    if (folder / "config.json").is_file():
        check_same_model(locate(model, weights=False) / "config.json", folder / "config.json")
    paths = {name: folder / name for name in _list_files(folder, real_roots)}
    is_large = sum(path.stat().st_size for path in paths.values()) > _MOST_TO_DIGEST_WHOLE
    found = digest_files({str(path): is_large and name != _INDEX for name, path in paths.items()})
    digests = {name: found[str(path)] for name, path in paths.items()}
    for name, path in paths.items():
        if name != _INDEX:
            _check_tensors(path)
    # Samples may miss a sparse update, which must not pass for the weights that are already served.
    nonce = secrets.token_hex(8) if any(each.startswith(SAMPLED) for each in digests.values()) else ""
    digest = hashlib.sha256(msgspec.json.encode([info.fingerprint, str(folder), version, digests, nonce]))
    fingerprint = f"fp_{digest.hexdigest()[:16]}"
    return Weights(version or fingerprint, fingerprint, str(folder), digests)


def check_unchanged(weights: Weights) -> None:
    """On this node. Raises `StartupError`."""
    pinned = {str(Path(weights.folder, name)): digest for name, digest in weights.digests.items()}
    found = digest_files({path: digest.startswith(SAMPLED) for path, digest in pinned.items()})
    for path, digest in pinned.items():
        if found[path] != digest:
            change = "has changed" if found[path] else "is missing on a group's node"
            raise WeightsChangedError(f"{path}, of the weights {weights.version!r}, {change}")


def _find_folder(model_path: str, roots: Sequence[Path]) -> Path:
    """The same words whether or not a folder outside the roots exists."""
    for root in roots:
        folder = Path(os.path.realpath(root / model_path))
        if any(map(folder.is_relative_to, roots)) and os.path.isdir(folder):  # noqa: PTH112 (never raises)
            return folder
    raise StartupError(f"{model_path!r} is not a folder under weights_root ({', '.join(map(str, roots))})")


def _check_inside(folder: Path, name: str, roots: Sequence[Path]) -> None:
    is_plain = name.isprintable() and not Path(name).is_absolute() and ".." not in Path(name).parts
    if not (is_plain and any(map(Path(os.path.realpath(folder / name)).is_relative_to, roots))):
        raise StartupError(f"the checkpoint's {name[:200]!r} leads out of weights_root")


def _list_files(folder: Path, roots: Sequence[Path]) -> list[str]:
    shards = read_json(folder / _INDEX).get("weight_map", {})
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name.endswith(".safetensors") for name in shards.values()
    ):
        raise StartupError(f"the weight_map of {folder / _INDEX} must name safetensors files")
    names = list_weight_files(folder)
    for name in names:
        _check_inside(folder, name, roots)
    present = [name for name in names if os.path.isfile(folder / name)]  # noqa: PTH113 (never raises)
    if _SINGLE not in present:
        if not shards:
            raise StartupError(f"{folder} has no {_SINGLE}: weights must be a whole model's, in safetensors")
        if missing := set(shards.values()) - set(present):
            raise StartupError(f"{folder} has no {min(missing)[:200]}, which {_INDEX} names")
    return present


def _check_tensors(path: Path) -> None:
    """A run that has diverged saves NaN, which a trial step shows only if it happens to read it."""
    check_content(path)
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # which vouches for the header
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            first = file.tell()
            for name, tensor in header.items():
                if tensor["dtype"] not in _FLOATS:
                    continue
                kind, infinity = _FLOATS[tensor["dtype"]]
                limit = infinity - (len(tensor["shape"]) > 1)  # a bound or a mask may well be infinite
                start, end = tensor["data_offsets"]
                file.seek(first + start)
                slab_bytes = _SLAB_ELEMENTS * np.dtype(kind).itemsize
                for offset in range(start, end, slab_bytes):
                    bits = np.frombuffer(file.read(min(slab_bytes, end - offset)), kind)
                    if (bits & kind(np.iinfo(kind).max >> 1)).max() > limit:
                        raise StartupError(
                            f"the tensor {name[:200]} in {path} has values that are not finite"
                        )
    except (OSError, ValueError, SafetensorError) as error:
        raise StartupError(f"cannot read the weights in {path}: {one_line(error)}") from None
