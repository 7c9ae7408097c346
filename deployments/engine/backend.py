"""The seam between an engine group and what runs inside it.

Each backend is a package with its settings in `config`, and two faces:

- `launch`, which the replica and `build` import, and which imports neither torch nor MPI. It is a `Launcher`.
- a program that `mpirun` starts, which reads a `GroupSpec` and hands a `Backend` to `worker.serve`.
"""

from typing import Generic, Literal, Protocol, TypeVar, runtime_checkable

from pydantic import BaseModel, SerializeAsAny

from stopline.deployments.messages import ModelInfo, SequenceRequest, Step
from stopline.deployments.messages.config import EngineConfig, ModelConfig
from stopline.deployments.messages.control import Arrange, Arranged

BackendConfig = TypeVar("BackendConfig", bound=EngineConfig)

Role = Literal["mixed", "prefill", "decode"]  # the last two where `prefill_replicas` allows both

# The code of an "overloaded" failure by which a sound backend asks to be drained and replaced.
GROUP_SPENT = "group_spent"


class GroupSpec(BaseModel, Generic[BackendConfig]):
    """All that the ranks are told. `engine` and `device` are resolved, never `auto`."""

    model: ModelConfig
    engine: SerializeAsAny[BackendConfig]
    max_seq_len: int
    link_path: str  # the replica's Unix socket, on rank 0's node
    vocab_size: int = 0  # `ModelInfo`'s, for a backend that does not see the weights
    hosts: list[str] = []  # the address of each of its nodes. With none, it lends no blocks.
    role: Role = "mixed"

    @property
    def rank_hosts(self) -> list[str]:
        return [host for host in self.hosts for _ in range(self.engine.num_ranks // len(self.hosts))]


class Launcher(Protocol):
    def check(self, model: ModelConfig, engine: EngineConfig, info: ModelInfo) -> None:
        """Raises `StartupError` for what this backend cannot serve. May run on a node with no GPU."""

    def fetch_weights(self, model: ModelConfig, engine: EngineConfig) -> None:
        """Brings them to this node."""

    def command(self, python: str, engine: EngineConfig) -> list[str]:
        """What `mpirun` runs as each rank. It finds its spec with `worker.read_spec`."""

    def environment(self, engine: EngineConfig) -> dict[str, str]:
        """Variables that every rank needs."""


class Backend(Protocol):
    """Token ids in, token ids out. All calls come from one event loop."""

    description: str
    max_seq_len: int  # the spec's, or less if that is all that its cache holds

    def submit(self, sequence_id: int, request: SequenceRequest) -> None:
        """Queues a sequence, or raises `RequestError` naming a field that it cannot honour."""

    def abort(self, sequence_id: int) -> None:
        """Frees the sequence's place. It yields no more outputs. Unknown ids are ignored."""

    async def step(self) -> Step:
        """Waits until there is progress, or an abort has changed the stats. Raising breaks the group."""

    def close(self) -> None:
        """Lets the other ranks exit, or under a `Reloader` await its next order."""


@runtime_checkable
class Reloader(Protocol):
    """What a backend that `loads_in_place` hands to `worker.serve` instead."""

    def open(self) -> Backend:
        """One with an empty cache, on the weights that are served now."""

    def arrange(self, order: Arrange) -> Arranged:
        """The last backend has been closed and forgotten."""

    def close(self) -> None:
        """Lets the other ranks exit."""
