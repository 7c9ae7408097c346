"""Keeps one replica at its model's `DesiredState`, or at the `Trial` of an update that is under way.

Weights change only while no answer is open, and the gate opens only on the right ones. So no answer mixes
two versions, however calls to the replica interleave or are lost.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from stopline.deployments.channel import Handler, IncomingCall
from stopline.deployments.engine.replica import Replica
from stopline.deployments.engine.weights.checkpoint import WeightsChangedError, inspect_checkpoint
from stopline.deployments.engine.weights.loader import Holding, WeightLoader
from stopline.deployments.fleet.tables.register import EXCHANGE_EVERY_S, SharedState
from stopline.deployments.messages import Failure
from stopline.deployments.messages.control import ABORTED, DesiredState, GroupActivity, Trial, Weights
from stopline.deployments.messages.errors import RequestError, ServingError, StartupError, one_line
from stopline.deployments.messages.methods import APPLY_STATE, INSPECT_WEIGHTS, TRY_WEIGHTS, Method

logger = logging.getLogger("ray.serve")

_RETRY_S = 30.0
_ABORT = Failure("overloaded", "the operator has ended the answers under way", code=ABORTED)
_LEAVING = "the engine group is leaving"


class Reconciler:
    """Await `load`, let callers find the replica, and then call `start`."""

    def __init__(self, replica: Replica, loader: WeightLoader, shared: SharedState) -> None:
        self._replica = replica
        self._loader = loader
        self._shared = shared
        self._weights: Weights | None = None  # those of the open answers
        self._trial: Trial | None = None
        # For the next outcome, which is an error or None. Each has the trial that it waits on, if any.
        self._waiters: dict[asyncio.Future[str | None], Trial | None] = {}
        self._has_news = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        shared.on_change = self._notice_change
        replica.on_idle = self._notice_idle
        self._set_gate("updating")

    def handlers(self) -> dict[Method, Handler]:
        return {INSPECT_WEIGHTS: self._inspect, TRY_WEIGHTS: self._try, APPLY_STATE: self._apply}

    async def load(self) -> None:
        """Raises `StartupError`, but not for a checkpoint that is gone, which an update can replace."""
        with contextlib.suppress(ServingError):
            await self._shared.refresh(is_deciding=False)
        try:
            await self._bring_about(self._plan())
        except WeightsChangedError as error:
            self._set_gate("failed", str(error))

    def start(self) -> None:
        self._running = asyncio.create_task(self._run())

    def stop(self) -> None:
        """Running answers go on. All that are held go to other groups."""
        if self._running and self._running.cancel():
            self._report(_LEAVING)
            if not self._replica.gate.is_open:
                self._replica.gate.set(self._replica.gate.state, _LEAVING)
            if self._replica.is_set_aside:
                self._replica.end_calls(Failure("overloaded", _LEAVING))

    async def _inspect(self, asked: tuple[str, str | None], _: IncomingCall) -> Weights:
        loader = self._loader
        try:
            return await asyncio.to_thread(
                inspect_checkpoint, *asked, loader.engine.weights_root, loader.model, loader.info
            )
        except StartupError as error:
            raise RequestError(str(error), "model_path") from None

    async def _try(self, trial: Trial, caller: IncomingCall) -> None:
        """Sends a row once the weights are loaded, and then lasts until the caller leaves."""
        if self._trial:
            raise ServingError("overloaded", "another update of the weights is under way")
        self._trial = trial
        try:
            if error := await self._await_outcome(trial):
                raise ServingError("unavailable" if error == _LEAVING else "invalid", error, "model_path")
            caller.send(None)
            await asyncio.Future()
        finally:
            if self._trial is trial:
                self._trial = None
                self._has_news.set()

    async def _apply(self, state: DesiredState, _: IncomingCall) -> None:
        if state.base != self._shared.state.base:
            raise ServingError("unavailable", "the model's groups are being replaced by others")
        self._shared.adopt(state)
        self._notice_change()
        if (error := await self._await_outcome()) and error != _LEAVING:
            raise ServingError("unavailable", error)

    async def _await_outcome(self, trial: Trial | None = None) -> str | None:
        if self._running and self._running.done():
            return _LEAVING
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._waiters[outcome] = trial
        self._has_news.set()
        return await outcome

    def _report(self, error: str | None, concerns: Callable[[Trial | None], bool] = lambda _: True) -> None:
        for waiter in [waiter for waiter, trial in self._waiters.items() if concerns(trial)]:
            del self._waiters[waiter]
            if not waiter.done():
                waiter.set_result(error)

    def _notice_change(self) -> None:
        if self._trial and self._trial.weights == self._shared.state.weights:
            self._trial = None
        self._has_news.set()

    def _notice_idle(self) -> None:
        if not self._replica.gate.is_open:
            self._has_news.set()

    async def _run(self) -> None:
        await self._catch_up()
        while True:
            self._has_news.clear()
            trial, retry_s = self._trial, None
            try:
                if await self._advance():
                    self._report(None)
            except Exception as error:
                self._fail(trial, error)
                retry_s = 0 if trial else _RETRY_S
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), retry_s)

    def _fail(self, trial: Trial | None, error: Exception) -> None:
        is_foreseen = isinstance(error, StartupError)
        reason = str(error) if is_foreseen else f"{type(error).__name__}: {one_line(error)}"
        logger.error("Could not load the weights: %s", reason, exc_info=not is_foreseen)
        self._report(reason, lambda waited_on: waited_on is trial)
        if trial is None:
            self._set_gate("failed", reason)
            self._replica.end_calls(Failure("overloaded", reason))
        elif trial is self._trial:
            self._trial = None

    async def _catch_up(self) -> None:
        """A change that was made before callers could find this replica has reached only the coordinator."""
        while True:
            try:
                await self._shared.refresh()
            except ServingError:
                await asyncio.sleep(EXCHANGE_EVERY_S)
            else:
                return

    def _plan(self) -> Holding:
        state = self._shared.state
        if self._trial:
            return Holding(self._trial.weights, state.weights)
        # With only the weights woken, an update is usually next. So none are loaded just to be replaced.
        if "weights" in state.asleep or (state.asleep and self._loader.holding.served != state.weights):
            return Holding(None, state.weights if state.sleep_level == 1 else None)
        return Holding(state.weights)

    async def _advance(self) -> bool:
        """Takes the next step, and says whether the replica is now as it should be."""
        replica, state, trial, wanted = self._replica, self._shared.state, self._trial, self._plan()
        must_load = not self._loader.has(wanted)
        self._set_gate(*self._choose_gate(must_load))
        is_changing = (trial.weights if trial else state.weights) != self._weights
        if (state.is_stopped and state.mode == "abort") or (trial and trial.aborts and is_changing):
            replica.end_calls(_ABORT)
        elif state.is_stopped and state.mode == "keep" and not is_changing:
            replica.set_aside()
        elif replica.is_set_aside:
            if replica.num_calls:
                await self._bring_about(Holding(self._weights))
            replica.take_up()
            self._has_news.set()
            return False
        if (must_load or state.is_stopped) and replica.num_calls and not replica.is_set_aside:
            return False
        if must_load:
            await self._bring_about(wanted)
            self._has_news.set()  # what is wanted may have changed meanwhile
        return not must_load

    def _choose_gate(self, must_load: bool) -> tuple[GroupActivity, str | None]:
        state, trial = self._shared.state, self._trial
        if trial and trial.is_rolling and not state.is_stopped:
            return (
                ("updating", "the engine group is loading other weights") if must_load else ("serving", None)
            )
        if trial or (must_load and not state.is_stopped):
            return "updating", None
        return "asleep" if state.asleep else "paused" if state.is_paused else "serving", None

    def _set_gate(self, activity: GroupActivity, refusal: str | None = None) -> None:
        gate, was_open = self._replica.gate, self._replica.gate.is_open
        gate.set(activity, refusal)
        if gate.is_open != was_open:
            self._replica.reporter.describe(is_open=gate.is_open)

    async def _bring_about(self, wanted: Holding) -> None:
        if self._loader.has(wanted):
            return
        await self._loader.bring_about(wanted)
        if weights := wanted.served:
            self._replica.reporter.forget_cache()
            if weights.folder:  # the same on every group, so that they can lend each other blocks
                self._replica.reset_prefix_cache(weights.fingerprint.encode())
            if weights.folder and weights != self._weights:
                logger.info("Loaded the weights %r from %a.", weights.version, weights.folder)
            self._weights = weights
            self._replica.weights = weights.fingerprint
            self._replica.weight_version = weights.version if self._loader.engine.weights_root else None
