"""One commit of a hub repository. Files are fetched by name, since a mirror may be unable to list them."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files import disk_cache

logger = logging.getLogger("ray.serve")

_NUM_DOWNLOADS = 8
_LISTING_TIMEOUT_S = 10


@dataclass
class Snapshot:
    """A local folder, or the cache's folder for a commit, which `fetch` fills."""

    folder: Path
    commit: str | None = None
    local_path: Path | None = None
    """A local folder as the settings spell it, which each node resolves for itself."""
    repository: str | None = None
    listing: frozenset[str] | None = None
    """The repository's files, if the hub tells."""
    absent: set[str] = field(default_factory=set)
    """Otherwise, those that it has said it lacks."""
    is_offline: bool = False

    def fetch(self, names: Iterable[str], *, are_needed: bool = False) -> None:
        """Downloads those of the files that the repository has. Raises `StartupError`."""
        if self.repository is None:
            return
        missing = {name for name in names if not (self.folder / name).is_file()}
        if self.listing is not None:
            missing &= self.listing
        elif not are_needed:
            missing = set() if self.is_offline else missing - self.absent
        if missing:
            with ThreadPoolExecutor(_NUM_DOWNLOADS) as pool:
                list(pool.map(self._download, sorted(missing)))
            _remember(self)

    def _download(self, name: str) -> None:
        try:
            hf_hub_download(str(self.repository), name, revision=self.commit)
        except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
            # Any other failure must not pass for absence: a model without one of its files is another model.
            if self.listing is not None or not _is_absence(error):
                raise StartupError(
                    f"cannot download {name} of {self.repository!r}: {_quote(error)}"
                ) from None
            self.absent.add(name)


def open_snapshot(
    setting: str, name: str, revision: str | None, marks: Sequence[str], payload: str = "*.safetensors"
) -> Snapshot:
    """`name` is a folder or a hub id, perhaps with `@revision`. A repository must hold one of `marks`.

    While the hub is out of reach, a cached commit with a file like `payload` is taken as it is.
    """
    name, own_revision = split_revision(name)
    revision = revision or own_revision
    if Path(name).expanduser().is_dir():
        return _open_folder(setting, name, revision, marks)
    if Path(name).expanduser().exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"{setting} {name!r} is not a folder")
    try:
        return _open_repository(name, revision, marks, payload)
    except HFValidationError:
        problem = "is neither a folder nor a hub id"
    except GatedRepoError:
        problem = "is gated: accept its terms on the hub and set HF_TOKEN"
    except RepositoryNotFoundError:
        problem = "is neither a folder nor on the hub: check the spelling, or set HF_TOKEN if it is private"
    except RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except Exception as error:
        if _is_absence(error):
            status = _response(error).status_code
            problem = f"is not a folder, and the hub has no {marks[0]} for it (HTTP {status}): check the name"
        else:
            problem = f"is not a folder, not cached and not to be had from the hub: {_quote(error)}"
    raise StartupError(f"{setting} {name!r} {problem}")


def split_revision(name: str) -> tuple[str, str | None]:
    """A folder's own name may have an `@` too."""
    source, at, revision = name.rpartition("@")
    is_source = Path(source).expanduser().is_dir() if name.startswith(("/", ".", "~")) else bool(source)
    return (source, revision) if at and is_source and not Path(name).expanduser().is_dir() else (name, None)


def _open_folder(setting: str, name: str, revision: str | None, marks: Sequence[str]) -> Snapshot:
    """A repository's folder in the hub's cache stands for one of its snapshots."""
    folder = Path(name).expanduser().absolute()
    if any((folder / mark).exists() for mark in marks) or not (folder / "snapshots").is_dir():
        if revision not in (None, "main", folder.name):
            raise StartupError(f"{setting} {name!r} is a plain folder, so it has no revision {revision!r}")
        return Snapshot(folder, local_path=Path(name))
    commits = sorted(each.name for each in (folder / "snapshots").iterdir() if each.is_dir())
    if (ref := folder / "refs" / (revision or "main")).is_file():
        commit = ref.read_text().strip()
    else:
        commit = revision or (commits[0] if len(commits) == 1 else "main")
    if commit not in commits:
        held = ", ".join(commits) or "none"
        raise StartupError(f"{setting} {name!r} has no snapshot of {revision or 'main'!r}; it has {held}")
    return Snapshot(folder / "snapshots" / commit, commit, Path(name, "snapshots", commit))


def _open_repository(name: str, revision: str | None, marks: Sequence[str], payload: str) -> Snapshot:
    found = (try_to_load_from_cache(name, mark, revision=revision) for mark in marks)
    cached = next((Path(each).parent for each in found if isinstance(each, str)), None)
    known = _recall(name, cached) if cached else None
    if known and known.commit == revision:
        return known
    try:
        # Unlike a download, which tries again and again, this fails at once without a network.
        _try_each(marks, lambda mark: get_hf_file_metadata(hf_hub_url(name, mark, revision=revision)))
    except Exception as error:
        if cached and (
            snapshot := _fall_back(known or Snapshot(cached, cached.name, None, name), error, payload)
        ):
            if revision != cached.name and not isinstance(error, OfflineModeIsEnabled):
                logger.warning("Taking the cached commit %.8s of %s: %s", cached.name, name, _quote(error))
            return snapshot
        if not _may_pass(error):
            raise
    mark = Path(_try_each(marks, lambda mark: hf_hub_download(name, mark, revision=revision)))
    listing = _list_files(name, mark.parent.name)
    snapshot = Snapshot(mark.parent, mark.parent.name, None, name, listing if mark.name in listing else None)
    _remember(snapshot)
    return snapshot


def _fall_back(snapshot: Snapshot, error: Exception, payload: str) -> Snapshot | None:
    """The cached commit. Where the hub answers at all, what the cache may lack is still asked of it."""
    is_refused = _is_absence(error)  # of a file that it once had, so by a proxy or an emptied mirror
    is_out_of_reach = is_refused or _response(error) is None
    if isinstance(error, OfflineModeIsEnabled) or (is_out_of_reach and any(snapshot.folder.glob(payload))):
        snapshot.is_offline = True
        _opened[snapshot.folder] = snapshot
    elif is_refused:
        return None
    return snapshot


def _try_each(marks: Sequence[str], ask: Callable[[str], Any]) -> Any:
    try:
        return ask(marks[0])
    except Exception as error:
        if len(marks) == 1 or not _is_absence(error):
            raise
    return _try_each(marks[1:], ask)


def _list_files(name: str, commit: str) -> frozenset[str]:
    try:
        files = HfApi().model_info(name, revision=commit, timeout=_LISTING_TIMEOUT_S).siblings
    except Exception:  # mirrors fail at this in every way
        return frozenset()
    return frozenset(file.rfilename for file in files or ())


# A commit never changes, so what one process has learned of it spares the node's others every request.
_opened: dict[Path, Snapshot] = {}
_Learned = tuple[frozenset[str] | None, set[str]]


def _remember(snapshot: Snapshot) -> None:
    _opened[snapshot.folder] = snapshot
    disk_cache.keep(_find_place(snapshot.folder), msgspec.json.encode((snapshot.listing, snapshot.absent)))


def _recall(name: str, folder: Path) -> Snapshot | None:
    if folder not in _opened:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            learned = msgspec.json.decode(_find_place(folder).read_bytes(), type=_Learned)
            return Snapshot(folder, folder.name, None, name, *learned)
    return _opened.get(folder)


def _find_place(folder: Path) -> Path:
    """What one mirror lacks, another may have."""
    return disk_cache.find_place(".json", HfApi().endpoint.encode(), bytes(folder))


def _response(error: BaseException) -> Any:
    """The HTTP response behind an error, or None. Most come wrapped as a miss in the cache."""
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((each for each in responses if each is not None), None)


def _is_absence(error: BaseException) -> bool:
    """The hub gives its reason in headers. A mirror gives none, and on a bucket it may say 403."""
    if (response := _response(error)) is None or response.request.method != "HEAD":
        return False
    if code := response.headers.get("X-Error-Code"):
        return bool(code == "EntryNotFound")
    status = response.status_code
    return bool(status == 404 or (status == 403 and "X-Error-Message" not in response.headers))


def _may_pass(error: BaseException) -> bool:
    if (response := _response(error)) is None:
        return "Timeout" in type(error).__name__
    return bool(response.status_code in (408, 429) or response.status_code >= 500)


def _quote(error: BaseException) -> str:
    if (response := _response(error)) is not None and (said := response.headers.get("X-Error-Message")):
        return f"HTTP {response.status_code}: {said[:300]}"
    return one_line(error.__cause__ or error)
