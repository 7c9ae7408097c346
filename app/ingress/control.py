"""Changes a model's weights, and pauses it or puts it to sleep, on all its groups.

An update has two phases. Each group first tries the new weights, and only when all have passed do they become
the desired ones. A trial lasts as long as its call, so the groups also go back if this replica dies.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from stopline.app.graph.settings import Settings
from stopline.deployments.channel import Peer, Pool
from stopline.deployments.fleet.tables.register import SharedState
from stopline.deployments.messages.control import DesiredState, PauseMode, SleepTag, Trial, Weights
from stopline.deployments.messages.errors import ReplicaLostError, RequestError, ServingError
from stopline.deployments.messages.methods import (
    APPLY_STATE,
    INSPECT_WEIGHTS,
    RESET_PREFIX_CACHE,
    TRY_WEIGHTS,
)

logger = logging.getLogger("ray.serve")

_ALL_TAGS: frozenset[SleepTag] = frozenset({"weights", "kv_cache"})


class ModelControl:
    """Each method returns once every group has complied, or raises `ServingError`."""

    def __init__(self, settings: Settings, groups: Pool, shared: SharedState) -> None:
        self.settings = settings
        self._groups = groups
        self._shared = shared
        self._updating = asyncio.Lock()

    async def read(self) -> DesiredState:
        return await self._shared.refresh()

    async def update(self, model_path: str, version: str | None, *, aborts: bool = False) -> Weights:
        """It goes on even if its caller leaves."""
        if not self.settings.weights_root:
            raise RequestError("this model takes no other weights: start the server with weights_root")
        if self.settings.tensorrt_engine_dir:
            raise RequestError("the weights of a prebuilt engine (tensorrt_engine_dir) cannot be changed")
        return await asyncio.shield(self._update(model_path, version, aborts))

    async def pause(self, mode: PauseMode, *, clears_cache: bool) -> None:
        await self._change(lambda state: replace(state, is_paused=True, mode=mode))
        if clears_cache:
            await self._groups.broadcast(RESET_PREFIX_CACHE, secrets.token_bytes(16))

    async def resume(self) -> None:
        await self._change(lambda state: replace(state, is_paused=False))

    async def sleep(self, level: int, mode: PauseMode) -> None:
        await self._change(lambda state: replace(state, asleep=_ALL_TAGS, sleep_level=level, mode=mode))

    async def wake_up(self, tags: Collection[SleepTag] = ()) -> None:
        await self._change(lambda state: replace(state, asleep=state.asleep - set(tags or _ALL_TAGS)))

    async def close(self) -> None:
        await self._shared.close()

    async def _update(self, model_path: str, version: str | None, aborts: bool) -> Weights:
        async with self._updating:
            weights: Weights = await (await self._groups.pick()).call(INSPECT_WEIGHTS, (model_path, version))
            await self._groups.wait()
            groups = await self._groups.everyone()
            is_rolling = len(groups) > 1 and not self.settings.backend_part().loads_in_place
            trial = Trial(weights=weights, aborts=aborts, is_rolling=is_rolling)
            try:
                with ExitStack() as trials:
                    turns = [[group] for group in groups] if is_rolling else [groups]
                    if not any([await _try_on(turn, trial, trials) for turn in turns]):
                        raise ServingError("unavailable", "every group left before it had tried the weights")
                    await self._change(lambda state: replace(state, weights=weights))
            except ServingError as error:
                if self._shared.state.weights == weights:
                    message = f"the weights are in force, but a group does not serve them: {error}"
                    raise ServingError("unavailable", message) from None
                with suppress(ServingError):  # the first cause is the one to report
                    await self._spread()
                raise
        logger.info("%s now serves the weights %r.", self.settings.model_names[0], weights.version)
        return weights

    async def _change(self, edit: Callable[[DesiredState], DesiredState]) -> None:
        await self._shared.change(edit)
        await self._spread()

    async def _spread(self) -> None:
        """A group that starts later asks the coordinator before it takes a request."""
        while True:
            with suppress(ReplicaLostError):
                await self._groups.broadcast(APPLY_STATE, self._shared.state)
                return


async def _try_on(groups: list[Peer], trial: Trial, trials: ExitStack) -> bool:
    """Whether any has loaded the weights. One that leaves meanwhile need not."""

    async def try_on(group: Peer) -> bool:
        loaded = asyncio.get_running_loop().create_future()
        try:
            call = trials.enter_context(group.open(TRY_WEIGHTS, trial, loaded.set_result))
            await asyncio.wait([loaded, call.result], return_when=asyncio.FIRST_COMPLETED)
            if not loaded.done():
                call.result.result()
        except ServingError:
            if not group.is_leaving:
                raise
        return loaded.done()

    attempts = [asyncio.create_task(try_on(group)) for group in groups]
    try:
        return any(await asyncio.gather(*attempts))
    finally:
        for attempt in attempts:
            attempt.cancel()
