"""Finds an adapter's two files, and reads them at one go, so that a digest names exactly what is used."""

import functools
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stopline.deployments.messages.errors import RequestError, StartupError
from stopline.deployments.model.files.hub import open_snapshot
from stopline.deployments.model.files.locating import check_content

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MAX_CONFIG_BYTES = 2**20


class AdapterError(Exception):
    """Why an adapter cannot be used, as a clause that may follow its name."""

    def refusal(self, name: str) -> RequestError:
        return RequestError(f"adapter {name!r} cannot be used: {self}", "model", "invalid_adapter")


class UnreadableError(AdapterError):
    """The content is not at fault, so another try may do better."""


class Files(NamedTuple):
    config: bytes
    weights: np.ndarray  # the file's bytes
    digest: str


def pin(source: str) -> str:
    """A form of a folder or a hub id that means the same on every node, and at any later time."""
    if (path := Path(source).expanduser()).is_dir():
        return str(path.absolute())
    return f"{source.partition('@')[0]}@{_download(source).name}"


@functools.cache
def locate(pinned: str) -> Path:
    return Path(pinned) if pinned.startswith("/") else _download(pinned)


def read_config(folder: Path) -> bytes:
    return _read(folder / CONFIG, _MAX_CONFIG_BYTES, "").tobytes()


def read_files(folder: Path, max_bytes: int) -> Files:
    config = read_config(folder)
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise UnreadableError("its weights are a pickle, adapter_model.bin; save them as safetensors")
    weights = _read(folder / WEIGHTS, max_bytes, " (lora_memory)")
    digest = hashlib.sha256(hashlib.sha256(config).digest())
    digest.update(weights.data)
    return Files(config, weights, digest.hexdigest()[:32])


def _read(path: Path, max_bytes: int, setting: str) -> np.ndarray:
    """Not mapped: a mapped file that is rewritten kills the process."""
    try:
        check_content(path)
        if not path.is_file():
            raise UnreadableError(f"it has no {path.name}")
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > max_bytes:
                raise UnreadableError(
                    f"its {path.name} has {size} bytes, and the limit is {max_bytes}{setting}"
                )
            return np.fromfile(file, np.uint8, size)
    except OSError as error:
        raise UnreadableError(f"its {path.name} cannot be read: {error.strerror}") from None
    except StartupError as error:  # a client hears of it, so without the server's paths
        raise UnreadableError(str(error).replace(str(path), f"its {path.name}")) from None


def _download(source: str) -> Path:
    repository, _, revision = source.partition("@")
    try:
        snapshot = open_snapshot("its source", repository, revision or None, [CONFIG])
        snapshot.fetch([WEIGHTS], are_needed=True)
    except StartupError as error:
        raise UnreadableError(str(error)) from None
    return snapshot.folder
