"""The store's settings."""

import hashlib
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from platformdirs import user_data_path
from pydantic import ByteSize, Field, model_validator

from stopline.deployments.messages.config import Config

_SQLITE = "sqlite:///"
_POSTGRESQL = ("postgresql", "postgres", "postgresql+psycopg")


class StoreConfig(Config):
    store_url: str | None = Field(None, min_length=1)
    """`sqlite:////path/file`, `postgresql://user@host/name` or `none`. Unset, SQLite in your data folder."""
    store_files_url: str | None = Field(None, min_length=1)
    """A folder or an fsspec URL, such as `s3://bucket/path`, for files' contents. Unset, beside SQLite's."""
    store_ttl_s: float = Field(30 * 86400, gt=0, le=100 * 365 * 86400)
    """How long the store keeps anything. A conversation's time starts anew whenever it grows."""
    store_quota: ByteSize = Field(ByteSize(10 * 2**30), ge=1024, lt=2**62)
    """Most bytes that the store keeps for one tenant."""

    @model_validator(mode="after")  # a field's error would quote its value, and so a password
    def _check_urls(self) -> "StoreConfig":
        for name, url in (("store_url", self.store_url), ("store_files_url", self.store_files_url)):
            parts = urlsplit(url or "")
            if parts.password or "password" in parse_qs(parts.query):
                advice = "use PGPASSWORD or ~/.pgpass" if name == "store_url" else "use the environment"
                raise ValueError(f"{name} has a password, and Serve logs its arguments: {advice}")
        if self.is_sqlite:
            _check_absolute("store_url", self.sqlite_path, "sqlite:////var/lib/stopline/store.db")
        elif self.has_store and urlsplit(self.store_url or "").scheme not in _POSTGRESQL:
            raise ValueError("store_url must be sqlite:////path/file, postgresql://user@host/name or none")
        if folder := self.files_folder:
            _check_absolute("store_files_url", folder, "/var/lib/stopline/files")
        return self

    def for_realm(self, realm: str) -> "StoreConfig":
        """Servers with other keys, or none, share no default store: a tenant's name is not theirs alone."""
        return _RealmStoreConfig(**dict(self), realm=realm) if realm else self

    @property
    def default_file(self) -> str:
        return "store.db"

    @property
    def has_store(self) -> bool:
        return (self.store_url or "").lower() != "none"

    @property
    def is_sqlite(self) -> bool:
        return self.store_url is None or self.store_url.startswith(_SQLITE)

    @property
    def sqlite_path(self) -> Path:
        """On the machine that asks."""
        if self.store_url and self.is_sqlite:
            return Path(self.store_url.removeprefix(_SQLITE)).expanduser()
        return user_data_path("stopline") / self.default_file

    @property
    def files_folder(self) -> Path | None:
        """On the machine that asks; None for an object store."""
        if self.store_files_url is None:
            return Path(f"{self.sqlite_path}-files")
        path = self.store_files_url.removeprefix("file://")
        return None if "://" in path else Path(path).expanduser()


class _RealmStoreConfig(StoreConfig):
    realm: str

    @property
    def default_file(self) -> str:
        return f"store-{hashlib.sha256(self.realm.encode()).hexdigest()[:16]}.db"


def _check_absolute(name: str, path: Path, example: str) -> None:
    """Ray gives its processes working folders that it deletes."""
    if not path.is_absolute():
        raise ValueError(f"{name} needs an absolute path, as in {example}")
