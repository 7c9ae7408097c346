"""One name serves one set of files: a hub repository's are pinned by commit, and a folder's by digests."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files import locating
from stopline.deployments.model.files.digests import ABSENT, SAMPLED, digest_files, read_tensor_bounds
from stopline.deployments.model.files.hub import Snapshot

_MOST_TO_READ_WHOLE = 2**30  # of one checkpoint's weights, which takes a few seconds
_MAX_NAMED = 3


class FilesChangedError(StartupError):
    """This node's files are not the ones that the server started with."""


class Pin:
    """Takes down each source of a model's files. Every method raises `StartupError`."""

    def __init__(self) -> None:
        self._file_digests: dict[str, str] = {}
        self._weight_digests: dict[str, str] = {}
        self._contents: list[object] = []  # with no path of this machine

    def add_model(self, config: ModelConfig, *, is_draft: bool = False, weights: bool = True) -> str | None:
        """Returns its commit, if it has one."""
        snapshot = locating.open_model(config)
        names = locating.list_model_files(snapshot, config.trust_remote_code)
        if not locating.has_separate_tokenizer(config):
            names += locating.list_tokenizer_files(snapshot, config.trust_remote_code)
        self._add(snapshot, names, self._weight_digests if is_draft else self._file_digests)
        if weights and snapshot.local_path is not None:
            self._add_weights(snapshot, locating.list_weight_files(snapshot.folder))
        return snapshot.commit

    def add_tokenizer(self, config: ModelConfig) -> str | None:
        snapshot = locating.open_tokenizer(config)
        self._add(
            snapshot, locating.list_tokenizer_files(snapshot, config.trust_remote_code), self._file_digests
        )
        return snapshot.commit

    def add_engines(self, path: str) -> None:
        """TensorRT's prebuilt ones."""
        folder = Path(path).expanduser()
        if not (names := [each.name for each in folder.glob("*.engine")]):
            raise StartupError(
                f"tensorrt_engine_dir {path!r} holds no engines of trtllm-build's on this machine, "
                "which builds the graph and so must have them to pin them"
            )
        self._add_weights(Snapshot(folder, local_path=Path(path)), ["config.json", *names])

    def attach(self, info: ModelInfo, *settings: object) -> ModelInfo:
        """`settings` are those that make other answers of the same files."""
        digest = hashlib.sha256(msgspec.json.encode([self._contents, settings], order="sorted"))
        return msgspec.structs.replace(
            info,
            fingerprint=f"fp_{digest.hexdigest()[:16]}",
            file_digests=self._file_digests,
            weight_digests=self._weight_digests,
        )

    def _add_weights(self, snapshot: Snapshot, names: list[str]) -> None:
        paths = [path for name in names if (path := snapshot.folder / name).is_file()]
        for path in paths:
            _check_weights(path)
        is_large = sum(path.stat().st_size for path in paths) > _MOST_TO_READ_WHOLE
        self._add(snapshot, names, self._weight_digests, is_large)

    def _add(
        self, snapshot: Snapshot, names: Iterable[str], digests: dict[str, str], is_large: bool = False
    ) -> None:
        if snapshot.local_path is None:
            self._contents.append(snapshot.commit)
            return
        paths = {name: str(snapshot.local_path / name) for name in names}
        digests |= digest_files({path: is_large and not path.endswith(".json") for path in paths.values()})
        self._contents.append({name: digests[path] for name, path in paths.items() if digests[path]})


def check_files(info: ModelInfo, *, weights: bool) -> None:
    """Raises `FilesChangedError`. It reads a file again only if that has been touched."""
    pinned = info.file_digests | info.weight_digests if weights else info.file_digests
    found = digest_files({path: digest.startswith(SAMPLED) for path, digest in pinned.items()})
    changes = [
        f"{path} {'is new' if digest == ABSENT else 'is missing' if found[path] == ABSENT else 'differs'}"
        for path, digest in pinned.items()
        if found[path] != digest
    ]
    if changes:
        more = f" and {len(changes) - _MAX_NAMED} more" if len(changes) > _MAX_NAMED else ""
        raise FilesChangedError(
            f"the model's files have changed since the server pinned them as {info.fingerprint}: "
            f"{', '.join(changes[:_MAX_NAMED])}{more}. Put them back, or restart the server to serve these"
        )


@contextlib.contextmanager
def reading_pinned(info: ModelInfo) -> Iterator[None]:
    """Around code that reads a model's small files, which may change while it does."""
    check_files(info, weights=False)
    yield
    check_files(info, weights=False)


def _check_weights(path: Path) -> None:
    locating.check_content(path)
    if path.suffix == ".safetensors":
        try:
            with path.open("rb") as file:
                bounds = read_tensor_bounds(file)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        if bounds is None:
            raise StartupError(f"{path} is not a safetensors file")
        if (size := path.stat().st_size) != bounds[-1]:
            raise StartupError(f"{path} has {size} bytes, but its header says {bounds[-1]}: copy it again")
