"""Who is calling: the API keys, and the caller of the request in hand, over HTTP and gRPC alike."""

import hashlib
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.key_file import Tenant, read_tenants
from stopline.deployments.errors import StartupError

logger = logging.getLogger("ray.serve")

OPERATOR = Tenant(name="", key=[], admin=True)  # also the handle's callers, and all where no key is needed


class Keys:
    """The operator's key and the named ones. It holds their digests, so a look-up's time betrays nothing."""

    def __init__(self, operator_key: str | None = None, file: str | None = None) -> None:
        """Raises `StartupError` if the file is wrong."""
        self.is_needed = bool(operator_key or file)
        self._operator = {_digest(operator_key.strip().encode()): OPERATOR} if operator_key else {}
        self._path = Path(file).expanduser() if file else None
        self._version = self._find_version()
        self._tenants = self._read()

    def identify(self, headers: Mapping[str, str]) -> Tenant:
        """Raises a 401 unless either header has a key."""
        if not self.is_needed:
            return OPERATOR
        self._reread()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        sent = [offer.encode("latin-1", "replace").strip() for offer in offers]  # as headers were decoded
        for offer in sent:
            if tenant := self._tenants.get(_digest(offer)):
                return tenant
        advice = "send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        message = "wrong API key" if any(sent) else f"missing API key; {advice}"
        raise HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _reread(self) -> None:
        if (version := self._find_version()) != self._version:
            self._version = version
            try:
                self._tenants = self._read()
            except StartupError as error:
                logger.error("The earlier API keys stay in force: %s", error)

    def _read(self) -> dict[bytes, Tenant]:
        tenants = read_tenants(self._path) if self._path else []
        return self._operator | {_digest(key.encode()): tenant for tenant in tenants for key in tenant.key}

    def _find_version(self) -> tuple[int, ...] | None:
        """Changes with an edit, a rename over the file, or Kubernetes' swap of a link."""
        try:
            status = self._path.stat() if self._path else None
        except OSError:
            return None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@dataclass(frozen=True, eq=False)
class Caller:
    """One HTTP request, gRPC call or gRPC stream."""

    keys: Keys
    headers: Mapping[str, str]

    def identify(self) -> Tenant:
        """Asks anew each time, since a stream may outlive its key."""
        return self.keys.identify(self.headers)


CALLER: ContextVar[Caller] = ContextVar("caller", default=Caller(Keys(), {}))  # noqa: B039 (it never changes)
