"""Files' contents. A blob is a run of numbered parts, each written whole: object stores cannot append."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from stopline.app.store.config import StoreConfig
from stopline.app.store.storage import private


class Contents(Protocol):
    def write(self, blob_id: str, part: int, data: bytes) -> None: ...

    def read(self, blob_id: str, part: int, start: int, end: int | None) -> bytes: ...

    def erase(self, blob_id: str) -> None: ...


class FolderContents:
    """fsspec's local files are neither private nor synced."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def write(self, blob_id: str, part: int, data: bytes) -> None:
        folder = self._root / blob_id
        for each in (self._root.parent, self._root, folder):
            private.make_folder(each)
        draft = folder / f"{part}.{os.urandom(8).hex()}"
        with open(draft, "wb", opener=private.opener) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / str(part))

    def read(self, blob_id: str, part: int, start: int, end: int | None) -> bytes:
        with (self._root / blob_id / str(part)).open("rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def erase(self, blob_id: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._root / blob_id)


class ObjectContents:
    def __init__(self, url: str) -> None:
        import fsspec

        self._files, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")

    def write(self, blob_id: str, part: int, data: bytes) -> None:
        self._files.pipe_file(f"{self._root}/{blob_id}/{part}", data)

    def read(self, blob_id: str, part: int, start: int, end: int | None) -> bytes:
        return self._files.cat_file(f"{self._root}/{blob_id}/{part}", start=start, end=end)

    def erase(self, blob_id: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm(f"{self._root}/{blob_id}", recursive=True)


def open_contents(config: StoreConfig) -> Contents:
    folder = config.files_folder
    return FolderContents(folder) if folder else ObjectContents(config.store_files_url or "")
