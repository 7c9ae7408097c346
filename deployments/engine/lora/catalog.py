"""The adapters that one model offers, by name, as they are on disk now."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stopline.deployments.engine.lora.config import parse_config
from stopline.deployments.engine.lora.files import (
    CONFIG,
    WEIGHTS,
    AdapterError,
    UnreadableError,
    locate,
    pin,
    read_config,
    read_files,
)
from stopline.deployments.engine.lora.layout import read_layout
from stopline.deployments.messages import Adapter
from stopline.deployments.messages.config import LoraConfig
from stopline.deployments.messages.errors import StartupError

_MAX_DEPTH = 3  # of folders under the root, as in `team/run/checkpoint-500`
_MAX_REMEMBERED = 4096
_SETTLING_S = 2  # file times are coarse, so a file that is this new may change again and keep its time

_readers = ThreadPoolExecutor(2, thread_name_prefix="adapter")  # each holds a whole adapter in memory


def check_adapters(config: LoraConfig) -> dict[str, Any]:
    """The settings, in a form that holds on every node. Raises `StartupError` for an adapter that is bad."""
    pinned, root = {}, None
    for name, source in config.lora_adapters.items():
        try:
            pinned[name] = pin(source)
            _inspect(name, pinned[name], config.lora_memory)
        except AdapterError as error:
            raise StartupError(f"lora_adapters: {error.refusal(name)}") from None
    if config.lora_root is not None:
        root = str(Path(config.lora_root).expanduser().absolute())
        if not Path(root).is_dir():
            raise StartupError(f"lora_root {config.lora_root!r} is not a folder")
    return {"lora_adapters": pinned, "lora_root": root}


class Catalog:
    def __init__(self, config: LoraConfig) -> None:
        """Takes settings that `check_adapters` has settled."""
        self._config = config
        self._seen: dict[str, tuple[Any, asyncio.Future[Adapter]]] = {}  # with its files' stamps

    def is_in_root(self, name: str) -> bool:
        return self._find_in_root(name) is not None

    def list_root(self, parent: str = "") -> Iterator[str]:
        if self._config.lora_root is None or parent.count("/") == _MAX_DEPTH:
            return
        children: list[str] = []
        with contextlib.suppress(OSError), os.scandir(Path(self._config.lora_root, parent)) as entries:
            children = sorted(parent + entry.name for entry in entries if os.path.isdir(entry))  # noqa: PTH112
        for name in filter(self._resolve, children):
            if self.is_in_root(name):
                yield name
            yield from self.list_root(f"{name}/")

    def is_trained_on(self, name: str, model: str) -> bool:
        """Of an adapter in the root. By the path's last part, since the trainer may have had its own copy."""
        with contextlib.suppress(AdapterError):
            if folder := self._find_in_root(name):
                base = parse_config(read_config(folder)).base_model_name_or_path
                return Path(base or "").name == Path(model).name
        return False

    async def describe(self, name: str) -> Adapter:
        """Reads the files only if they have changed. Raises `RequestError`."""
        try:
            source, stamps = await asyncio.to_thread(self._stamp, name)
            seen = self._seen.pop(name, None)
            if seen is None or seen[0] != (source, stamps):
                reading = _readers.submit(_inspect, name, source, self._config.lora_memory)
                seen = (source, stamps), asyncio.wrap_future(reading)
            self._seen[name] = seen
            if len(self._seen) > _MAX_REMEMBERED:
                del self._seen[next(iter(self._seen))]
            return await asyncio.shield(seen[1])
        except AdapterError as error:
            if isinstance(error, UnreadableError):
                self._seen.pop(name, None)
            error.__traceback__ = error.__context__ = None  # it is remembered, and they hold the file's bytes
            raise error.refusal(name) from None

    def _stamp(self, name: str) -> tuple[str, list[tuple[int, ...]]]:
        if (source := self._config.lora_adapters.get(name) or self._find_in_root(name)) is None:
            raise UnreadableError("it is no longer under lora_root")
        folder, stamps = locate(str(source)), list[tuple[int, ...]]()
        for file in (CONFIG, WEIGHTS):
            with contextlib.suppress(OSError):  # reading it will say what is wrong
                status = (folder / file).stat()
                is_new = time.time() - status.st_ctime < _SETTLING_S
                stamps.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, is_new))
        return str(source), stamps

    def _find_in_root(self, name: str) -> Path | None:
        folder = self._resolve(name)
        if folder is None or not os.path.isfile(folder / CONFIG):  # noqa: PTH113 (never raises)
            return None
        return folder if all(self._is_inside(folder / file) for file in (CONFIG, WEIGHTS)) else None

    def _resolve(self, name: str) -> Path | None:
        parts = name.split("/", _MAX_DEPTH)
        if self._config.lora_root is None or len(parts) > _MAX_DEPTH:
            return None
        if not all(0 < len(part) < 256 and part.isprintable() and part[0] != "." for part in parts):
            return None
        folder = Path(os.path.realpath(Path(self._config.lora_root, *parts)))
        return folder if self._is_inside(folder) else None

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(str(self._config.lora_root)))


def _inspect(name: str, source: str, max_bytes: int) -> Adapter:
    files = read_files(locate(source), max_bytes)
    read_layout(files)
    return Adapter(name, source, files.digest, len(files.weights))
