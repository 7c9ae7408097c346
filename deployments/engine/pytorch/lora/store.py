"""The adapters that a rank holds. Each rank reads them on a thread of its own, while the steps go on."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from msgspec import Struct
from torch import Tensor

from stopline.deployments.engine.lora.files import AdapterError, UnreadableError
from stopline.deployments.engine.lora.gate import read_exactly
from stopline.deployments.engine.lora.updates import Target, Update, read_updates
from stopline.deployments.engine.pytorch.runtime.background import Background
from stopline.deployments.engine.pytorch.runtime.context import RankContext
from stopline.deployments.engine.scheduling.batch import Chunk
from stopline.deployments.messages import Adapter
from stopline.deployments.messages.errors import one_line

logger = logging.getLogger(__name__)


class Adaptable(Protocol):
    """A model's side of it."""

    @property
    def targets(self) -> Mapping[str, Target]: ...

    def pack(self, updates: Mapping[str, Update]) -> Any:
        """A copy of this rank's part. It runs beside the steps, and must not talk to other ranks."""

    def forward(self, chunks: list[Chunk], adapters: Sequence[Any]) -> Tensor:
        """As `Model.forward`. Each chunk has what `pack` made, or None."""


class LoadAdapter(Struct, frozen=True, tag=True):
    """Starts loading, unless that has begun, and asks how far all the ranks are."""

    adapter: Adapter


class DropAdapter(Struct, frozen=True, tag=True):
    digest: str


AdapterCommand = LoadAdapter | DropAdapter


class AdapterStore:
    """Every rank's must be given the same commands and steps."""

    def __init__(self, context: RankContext, model: Adaptable) -> None:
        self._context = context
        self._model = model
        self._threads = Background(2, thread_name_prefix="adapter")
        self._packed: dict[str, Future[Any]] = {}

    def forward(self, chunks: list[Chunk]) -> Tensor:
        adapters = [self._packed[chunk.adapter].result() if chunk.adapter else None for chunk in chunks]
        return self._model.forward(chunks, adapters)

    def apply(self, command: AdapterCommand) -> bool:
        """Whether every rank has carried it out. If one could not, all raise its `AdapterError`."""
        if isinstance(command, DropAdapter):
            del self._packed[command.digest]
            return True
        digest = command.adapter.digest
        if digest not in self._packed:
            self._packed[digest] = self._threads.submit(self._read, command.adapter)
        own = self._packed[digest]
        outcomes = self._context.ranks.exchange(own.done() and (own.exception() or True))
        if not all(outcomes):
            return False
        for outcome in outcomes:
            if isinstance(outcome, AdapterError):
                del self._packed[digest]
                raise outcome
        return True

    def _read(self, adapter: Adapter) -> Any:
        try:
            files = read_exactly(adapter, self._context.spec.engine)
            return self._model.pack(read_updates(files, self._model.targets, self._context.folder))
        except AdapterError:
            raise
        except Exception as error:  # such as a lack of memory, which must not end the group
            logger.exception("Could not load adapter %r", adapter.name)
            raise UnreadableError(f"{type(error).__name__}: {one_line(error)}") from None
