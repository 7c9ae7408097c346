"""What an operator asks of a model's running groups: other weights, a pause, or sleep."""

import hashlib
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from stopline.deployments.messages.request import ModelInfo

PauseMode = Literal["abort", "wait", "keep"]  # what becomes of the answers under way
SleepTag = Literal["weights", "kv_cache"]
GroupActivity = Literal["serving", "paused", "asleep", "updating", "failed"]

ABORTED = "abort"  # the code of the failure by which a group ends an answer, and then its stop reason
DEFAULT_VERSION = "default"


class Weights(Struct, frozen=True):
    """One version of a model's tensors. Without a folder, those that the settings name."""

    version: str
    fingerprint: str
    folder: str = ""
    digests: dict[str, str] = field(default_factory=dict)  # by the files' names there

    def rebase(self, base: str) -> "Weights":
        """The same tensors, in a model with other settings and so with the fingerprint `base`."""
        digest = hashlib.sha256(f"{base} {self.fingerprint}".encode())
        return replace(self, fingerprint=f"fp_{digest.hexdigest()[:16]}")


class DesiredState(Struct, frozen=True, kw_only=True):
    """What every group of a model is to do. Of two, the one with the higher `serial` holds."""

    base: str  # the fingerprint of the model as its settings have it
    weights: Weights
    serial: int = 0
    is_paused: bool = False
    asleep: frozenset[SleepTag] = frozenset()
    sleep_level: int = 1  # at 2, the weights are not kept in main memory
    mode: PauseMode = "abort"

    @classmethod
    def initial(cls, info: ModelInfo) -> "DesiredState":
        return cls(base=info.fingerprint, weights=Weights(DEFAULT_VERSION, info.fingerprint))

    @property
    def is_stopped(self) -> bool:
        return self.is_paused or bool(self.asleep)


class Trial(Struct, frozen=True, kw_only=True):
    """Has a group load weights that are not yet the desired ones. It goes back when the call ends."""

    weights: Weights
    aborts: bool = False  # the answers under way, rather than waiting for them
    is_rolling: bool = False  # other groups take its requests meanwhile, and it serves as soon as it can


# Between an engine replica and its rank 0, which has no sequences at the time.


class Arrange(Struct, frozen=True, tag=True):
    """Serve one folder's weights, keep another's in main memory, and drop the rest."""

    serve: str | None
    keep: str | None


class Arranged(Struct, frozen=True, tag=True):
    max_seq_len: int | None = None
    error: str | None = None  # then nothing is served, and `keep` is still held
    lacks_room: bool = False  # in main memory, so the ranks must start again instead
