"""The adapters that a rank holds. Each rank reads them on a thread of its own, while the steps go on."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from msgspec import Struct
from torch import Tensor

from stopline.deployments.engine.lora.files import AdapterError, UnreadableError
from stopline.deployments.engine.lora.gate import read_exactly
from stopline.deployments.engine.lora.updates import Target, Update, read_updates
from stopline.deployments.engine.pytorch.background import Background
from stopline.deployments.engine.pytorch.fused.adapters import FusedAdapters
from stopline.deployments.engine.pytorch.fused.model import FusedModel
from stopline.deployments.engine.pytorch.lora.layers import LayerAdapters
from stopline.deployments.engine.pytorch.site import Site
from stopline.deployments.engine.scheduling.batch import Chunk, Model
from stopline.deployments.messages import Adapter
from stopline.deployments.messages.errors import one_line

logger = logging.getLogger(__name__)

_POLL_S = 0.02


class Adaptable(Protocol):
    """A model's side of it."""

    @property
    def targets(self) -> Mapping[str, Target]: ...

    def pack(self, updates: Mapping[str, Update]) -> Any:
        """A copy of this rank's part. It runs beside the steps, and must not talk to other ranks."""

    def forward(self, chunks: list[Chunk], adapters: Sequence[Any]) -> Tensor:
        """As `Model.forward`. Each chunk has what `pack` made, or None."""


class Load(Struct, frozen=True, tag=True):
    """Starts loading, unless that has begun, and asks how far all the ranks are."""

    adapter: Adapter


class Drop(Struct, frozen=True, tag=True):
    digest: str


Order = Load | Drop


class AdapterStore:
    """Every rank's must be given the same orders and steps."""

    def __init__(self, site: Site, model: Adaptable) -> None:
        self._site = site
        self._model = model
        self._threads = Background(2, thread_name_prefix="adapter")
        self._packed: dict[str, Future[Any]] = {}

    def forward(self, chunks: list[Chunk]) -> Tensor:
        adapters = [self._packed[chunk.adapter].result() if chunk.adapter else None for chunk in chunks]
        return self._model.forward(chunks, adapters)

    def obey(self, order: Order) -> bool | AdapterError:
        """Whether every rank has carried it out, or why one could not."""
        if isinstance(order, Drop):
            del self._packed[order.digest]
            return True
        digest = order.adapter.digest
        if digest not in self._packed:
            self._packed[digest] = self._threads.submit(self._read, order.adapter)
        own = self._packed[digest]
        outcomes = self._site.ranks.exchange(own.done() and (own.exception() or True))
        if not all(outcomes):
            return False
        for outcome in outcomes:
            if isinstance(outcome, AdapterError):
                del self._packed[digest]
                return outcome
        return True

    def _read(self, adapter: Adapter) -> Any:
        try:
            files = read_exactly(adapter, self._site.spec.engine)
            return self._model.pack(read_updates(files, self._model.targets, self._site.folder))
        except AdapterError:
            raise
        except Exception as error:  # such as a lack of memory, which must not end the group
            logger.exception("Could not load adapter %r", adapter.name)
            raise UnreadableError(f"{type(error).__name__}: {one_line(error)}") from None


class RankLoader:
    """Rank 0's `Loader`. `give` has every rank's store obey an order, between two steps."""

    def __init__(self, give: Callable[[Order], bool | AdapterError]) -> None:
        self._give = give

    async def load(self, adapter: Adapter) -> None:
        while not (outcome := self._give(Load(adapter))):
            await asyncio.sleep(_POLL_S)
        if isinstance(outcome, AdapterError):
            raise outcome

    def drop(self, digest: str) -> None:
        self._give(Drop(digest))


def open_store(site: Site, model: Model) -> AdapterStore | None:
    """Every rank calls this, before the first step."""
    if not site.spec.engine.has_adapters:
        return None
    if isinstance(model, FusedModel):
        return AdapterStore(site, FusedAdapters(model.stack))
    return AdapterStore(site, LayerAdapters(model, model.network))  # type: ignore[attr-defined]
