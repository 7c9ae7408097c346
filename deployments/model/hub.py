"""One commit of a hub repository. Files are fetched by name, since a mirror may be unable to list them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    HfApi,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from stopline.deployments.errors import StartupError, one_line

_NUM_DOWNLOADS = 8
_LISTING_TIMEOUT_S = 10
_ABSENT = (403, 404)  # a mirror on a bucket that cannot be listed says 403


@dataclass(frozen=True)
class Snapshot:
    """A local folder, or the cache's folder for a commit, which `fetch` fills."""

    folder: Path
    repository: str | None = None
    """None if there is nowhere to fetch from: the folder is the user's, or the hub is out of reach."""
    listing: frozenset[str] | None = None
    """The repository's files, if the hub tells."""

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of the files that the repository has. Raises `StartupError`."""
        if self.repository is None:
            return
        wanted = set(names) if self.listing is None else self.listing.intersection(names)
        missing = sorted(name for name in wanted if not (self.folder / name).is_file())
        with ThreadPoolExecutor(_NUM_DOWNLOADS) as pool:
            list(pool.map(self._download, missing))

    def _download(self, name: str) -> None:
        try:
            hf_hub_download(str(self.repository), name, revision=self.folder.name)
        except Exception as error:  # the hub's HTTP library, and so its errors, vary by version
            # Any other failure must not pass for absence: a model without one of its files is another model.
            if self.listing is not None or _status(error) not in _ABSENT:
                reason = one_line(error.__cause__ or error)
                raise StartupError(f"cannot download {name} of {self.repository!r}: {reason}") from None


def open_snapshot(setting: str, name: str, revision: str | None, marks: Sequence[str]) -> Snapshot:
    """`name` is a folder or a hub id. A repository must hold one of the files `marks`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return Snapshot(path.absolute())
    if path.exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"{setting} {name!r} is not a folder")
    try:
        return _open_repository(name, revision, marks)
    except HFValidationError:
        problem = "is neither a folder nor a hub id"
    except GatedRepoError:
        problem = "is gated: accept its terms on the hub and set HF_TOKEN"
    except RepositoryNotFoundError:
        problem = "is neither a folder nor on the hub: check the spelling, or set HF_TOKEN if it is private"
    except RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except Exception as error:
        if (status := _status(error)) in _ABSENT:
            problem = f"is not a folder, and the hub has no {marks[0]} for it (HTTP {status}): check the name"
        else:
            problem = f"is not a folder, not cached and not to be had from the hub: {one_line(error)}"
    raise StartupError(f"{setting} {name!r} {problem}")


def _open_repository(name: str, revision: str | None, marks: Sequence[str]) -> Snapshot:
    try:
        mark = _find_mark(name, revision, marks)
    except Exception:
        for mark in marks:
            if isinstance(cached := try_to_load_from_cache(name, mark, revision=revision), str):
                return Snapshot(Path(cached).parent)
        raise
    folder = Path(hf_hub_download(name, mark, revision=revision)).parent
    listing = _list_files(name, folder.name)
    return Snapshot(folder, name, listing if mark in listing else None)


def _find_mark(name: str, revision: str | None, marks: Sequence[str]) -> str:
    """Unlike a download, this fails at once without a network."""
    try:
        get_hf_file_metadata(hf_hub_url(name, marks[0], revision=revision))
    except Exception as error:
        if len(marks) == 1 or _status(error) not in _ABSENT:
            raise
        return _find_mark(name, revision, marks[1:])
    return marks[0]


def _list_files(name: str, commit: str) -> frozenset[str]:
    try:
        files = HfApi().model_info(name, revision=commit, timeout=_LISTING_TIMEOUT_S).siblings
    except Exception:  # mirrors fail at this in every way
        return frozenset()
    return frozenset(file.rfilename for file in files or ())


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error. A mirror's bare 404 comes wrapped as a miss in the cache."""
    for link in (error, error.__cause__):
        if (response := getattr(link, "response", None)) is not None:
            return response.status_code
    return None
