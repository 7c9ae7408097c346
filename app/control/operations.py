"""A change to the running server as its callers see it, and what they can ask for."""

import secrets
import time
from collections.abc import Mapping
from typing import Any, Literal, Protocol

from msgspec import Struct, field


class Operation(Struct, kw_only=True):
    id: str
    kind: str
    started_at: float  # Unix time
    state: Literal["planned", "running", "done", "failed"] = "running"
    changes: list[dict[str, Any]] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    error: str | None = None

    @classmethod
    def begin(cls, kind: str) -> "Operation":
        return cls(id=secrets.token_hex(8), kind=kind, started_at=time.time())


class Control(Protocol):
    """Every method raises `ServingError`."""

    async def apply(self, args: Mapping[str, Any], *, is_dry_run: bool) -> Operation:
        """Returns once the settings have been checked."""

    async def watch(self, operation_id: str | None = None, num_seen: int | None = None) -> Operation | None:
        """With no id, the latest. Waits a few seconds for a step beyond `num_seen`."""

    async def load(self, name: str) -> None:
        """Returns once it serves."""

    async def unload(self, name: str) -> None: ...
