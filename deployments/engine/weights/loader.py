"""Brings a replica's ranks to hold the weights asked for: in place if they can, else by starting again."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from stopline.deployments.engine.launchers import get_launcher
from stopline.deployments.engine.weights.checkpoint import check_unchanged
from stopline.deployments.engine.weights.overlay import Overlays
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import EngineConfig, ModelConfig
from stopline.deployments.messages.control import Arrange, Arranged, Weights
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.pin import check_files

OnNodes = Callable[[Callable[[], None]], Awaitable[object]]  # runs a job on each of the group's nodes


class StartedGroup(Protocol):
    async def arrange(self, order: Arrange) -> Arranged: ...

    async def close(self) -> None: ...


class Holding(NamedTuple):
    served: Weights | None = None
    kept: Weights | None = None  # in main memory, to be served again without its files


class WeightLoader:
    """The group must have no sequences during a call."""

    def __init__(
        self,
        model: ModelConfig,
        engine: EngineConfig,
        info: ModelInfo,
        start_group: Callable[[ModelConfig], Awaitable[StartedGroup]],
        on_nodes: OnNodes = asyncio.to_thread,
    ) -> None:
        self.model, self.engine, self.info = model, engine, info
        self.holding = Holding()
        self._start_group = start_group
        self._on_nodes = on_nodes
        self._overlays = Overlays(model)
        self._group: StartedGroup | None = None
        self._started_on: Weights | None = None  # the ranks go on reading its overlay's small files

    def has(self, wanted: Holding) -> bool:
        return self._narrow(wanted) == self.holding

    async def bring_about(self, wanted: Holding) -> None:
        """Raises `StartupError`. Weights are kept only where the backend and the memory allow."""
        wanted = self._narrow(wanted)
        if wanted == self.holding:
            return
        new = wanted.served if wanted.served not in self.holding else None
        if new:
            await self._prepare(new)
        is_in_place = self.engine.loads_in_place and any(wanted) and (new is None or new.folder)
        if not (self._group and is_in_place and await self._arrange(self._group, wanted)):
            await self._restart(wanted.served)
        if new:
            try:
                await self._check(new)  # they may have changed while the ranks read them
            except StartupError:
                await self.bring_about(Holding(None, self.holding.kept))
                raise

    async def close(self) -> None:
        await self._restart(None)
        with contextlib.suppress(Exception):  # a lost node may be the reason for closing
            await self._on_nodes(partial(self._overlays.lay_out, []))

    def _narrow(self, wanted: Holding) -> Holding:
        can_keep = self.engine.loads_in_place and wanted.kept in self.holding and wanted.kept != wanted.served
        return wanted if can_keep else Holding(wanted.served)

    async def _prepare(self, weights: Weights) -> None:
        await self._check(weights)
        needed = list(filter(None, (weights, self._started_on, *self.holding)))
        await self._on_nodes(partial(self._overlays.lay_out, needed))
        await self._on_nodes(partial(_fetch, self._overlays.configure(weights), self.engine))

    async def _check(self, weights: Weights) -> None:
        await self._on_nodes(partial(_check_files, self.model, self.info, weights))

    async def _arrange(self, group: StartedGroup, wanted: Holding) -> bool:
        """False if the ranks have no room for it."""
        served, kept = (self._overlays.configure(each).model if each else None for each in wanted)
        result = await group.arrange(Arrange(served, kept))
        self.holding = Holding(None, wanted.kept) if result.error or result.lacks_room else wanted
        if result.error:
            raise StartupError(result.error)
        return not result.lacks_room

    async def _restart(self, weights: Weights | None) -> None:
        group, self._group, self.holding = self._group, None, Holding()
        if group:
            await group.close()
        if weights:
            self._group = await self._start_group(self._overlays.configure(weights))
            self._started_on, self.holding = weights, Holding(weights)


def _fetch(model: ModelConfig, engine: EngineConfig) -> None:
    get_launcher(engine.engine).fetch_weights(model, engine)  # before this node's ranks race to do it


def _check_files(model: ModelConfig, info: ModelInfo, weights: Weights) -> None:
    if weights.folder:
        check_unchanged(weights)
        pinned = info.weight_digests.items()  # a draft model's still count
        others = {path: digest for path, digest in pinned if not Path(path).is_relative_to(model.model)}
        info = replace(info, weight_digests=others)
    check_files(info, weights=True)
