"""Who is calling: the API keys, and the caller of the request in hand, over HTTP and gRPC alike."""

import hashlib
import logging
import os
import threading
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from stopline.app.api.http.errors import HIDES_CAUSES, HttpError
from stopline.app.api.http.key_file import Tenant, find_keys, read_tenants
from stopline.app.api.http.placeholders import PLACEHOLDER_ADVICE, is_placeholder
from stopline.app.graph.settings import API_KEY_VARIABLE
from stopline.deployments.messages.errors import StartupError

logger = logging.getLogger("ray.serve")

# Set for the ingress if the graph was built with a key, which a cluster's nodes do not inherit.
KEY_EXPECTED_VARIABLE = "STOPLINE_EXPECTS_API_KEY"

_SETTLING_S = 2

NamedKeys = dict[bytes, Tenant]  # by digest, and without the secrets

OPERATOR = Tenant(name="", key=[], admin=True)  # also the handle's callers, and all where no key is needed


def read_operator_key() -> str | None:
    """Raises `StartupError` where a key was meant and there is none, which would leave the server open."""
    key = os.environ.get(API_KEY_VARIABLE)
    if key is None and KEY_EXPECTED_VARIABLE in os.environ:
        raise StartupError(
            f"{API_KEY_VARIABLE} was set where the application was built, but not where Ray was started on "
            "this node: set it for `ray start` on every node"
        )
    if key is not None and not key.strip():
        raise StartupError(f"{API_KEY_VARIABLE} is empty: give it a key, or unset it to serve without one")
    return key


class Keys:
    """The operator's key and the named ones. It holds their digests, so a look-up's time betrays nothing."""

    def __init__(
        self, operator_key: str | None = None, file: str | None = None, last_good: NamedKeys | None = None
    ) -> None:
        """Raises `StartupError` if the key is wrong, or if the file is and there is no `last_good`."""
        if operator_key and is_placeholder(operator_key.strip()):
            raise StartupError(f"{API_KEY_VARIABLE}: {PLACEHOLDER_ADVICE}")
        self.is_needed = bool(operator_key or file)
        self._path = Path(file).expanduser() if file else None
        self._operator = {_digest(operator_key.strip().encode()): OPERATOR} if operator_key else {}
        self._lock = threading.Lock()
        self._fault: str | None = None
        self._version: tuple[int, ...] | None = None  # so that the first use reads the file
        self._named: NamedKeys = {}
        if last_good is None:
            last_good = _read(self._path) if self._path else {}
        self.last_good = last_good

    @property
    def realm(self) -> str:
        """What gives tenants' names their meaning: the file, whose keys may change, or else the one key."""
        # Links are not followed, since Kubernetes changes a file by swapping one.
        return str(self._path.absolute()) if self._path else b"".join(self._operator).hex()

    def identify(self, headers: Mapping[str, str]) -> Tenant:
        """Raises a 401 unless either header has a key."""
        if not self.is_needed:
            return OPERATOR
        self.refresh()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        sent = [offer.encode("latin-1", "replace").strip() for offer in offers]  # as headers were decoded
        for offer in sent:
            digest = _digest(offer)
            if tenant := self._named.get(digest) or self._operator.get(digest):
                return tenant
        advice = "send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        message = "wrong API key" if any(sent) else f"missing API key; {advice}"
        raise HttpError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def find(self, name: str) -> Tenant:
        """Raises a 401 for a tenant that has no key any more."""
        if name == OPERATOR.name:
            return OPERATOR
        self.refresh()
        if tenant := next((each for each in self._named.values() if each.name == name), None):
            return tenant
        raise HttpError(401, "the API key that asked for this has been withdrawn", code="invalid_api_key")

    def refresh(self) -> bool:
        """Returns whether the file is good. A wrong one can take keys away, and changes nothing else."""
        with self._lock:
            if self._path and (version := self._find_version(self._path)) != self._version:
                self._version = version
                self._reread(self._path)
            return self._fault is None

    def _reread(self, path: Path) -> None:
        try:
            self.last_good = self._named = _read(path)
            self._fault = None
        except StartupError as error:
            left = {_digest(key.encode(errors="replace")) for key in find_keys(path)}
            self._named = {digest: tenant for digest, tenant in self.last_good.items() if digest in left}
            if self._fault != str(error):
                logger.error("Only the earlier API keys that are still in the file work: %s", error)
            self._fault = str(error)

    def _find_version(self, path: Path) -> tuple[int, ...]:
        """Changes with an edit, a rename over the file, or Kubernetes' swap of a link."""
        try:
            status = path.stat()
        except OSError:
            return ()
        # File times are coarse, so a new file may change again unseen. And a failure to read may pass.
        is_settled = time.time() - status.st_ctime > _SETTLING_S
        retry = int(time.monotonic() / _SETTLING_S) if self._fault else 0
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, is_settled, retry


def _read(path: Path) -> NamedKeys:
    return {
        _digest(key.encode()): tenant.model_copy(update={"key": []})
        for tenant in read_tenants(path)
        for key in tenant.key
    }


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@dataclass(frozen=True, eq=False)
class Caller:
    """One HTTP request, gRPC call or gRPC stream."""

    keys: Keys
    headers: Mapping[str, str]
    tenant: str | None = None  # in place of the headers, for work that outlives its request

    def identify(self) -> Tenant:
        """Asks anew each time, since a stream may outlive its key."""
        return self.keys.identify(self.headers) if self.tenant is None else self.keys.find(self.tenant)


CALLER: ContextVar[Caller] = ContextVar("caller", default=Caller(Keys(), {}))  # noqa: B039 (it never changes)


def name_tenant() -> str:
    """Of the request in hand. Raises a 401."""
    return CALLER.get().identify().name


def authenticate(keys: Keys, headers: Mapping[str, str], *, needs_key: bool) -> Tenant | None:
    """Makes these headers' sender the caller of the request in hand. Raises a 401."""
    CALLER.set(caller := Caller(keys, headers))
    tenant = caller.identify() if needs_key else None
    HIDES_CAUSES.set(tenant is not None and not tenant.sees_all_models)
    return tenant


def act_for(keys: Keys, name: str) -> None:
    """Makes that tenant the caller of the task in hand. Raises a 401."""
    CALLER.set(caller := Caller(keys, {}, name))
    HIDES_CAUSES.set(not caller.identify().sees_all_models)
