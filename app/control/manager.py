"""The one actor that changes a running server. It starts with the first change, and goes with its graph.

A rollout can take an hour, so it must not depend on its client or on any ingress replica.
"""

import asyncio
import logging
import pickle
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from stopline.app.control import applying
from stopline.app.control.changes import PlannedChange, find_changes, given, read_wanted
from stopline.app.control.cluster import ServeCluster
from stopline.app.control.operations import Operation
from stopline.app.control.publishing import STATE
from stopline.app.control.rollout import Rollout
from stopline.app.control.state import FleetState, Revision, name_of
from stopline.app.graph.preflight import check_model
from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import ServingError, StartupError, one_line

logger = logging.getLogger("ray.serve")

_NUM_KEPT = 32
_WATCH_S = 5.0
_CHECK_GRAPH_EVERY_S = 3.0

Work = Callable[[], Awaitable[None]]


@ray.remote
class Manager:
    """Each method that begins an operation returns it once it has been checked, or why it is refused."""

    async def __init__(self, application: str, build: str, ingress: str, stage: str) -> None:  # type: ignore[misc]
        self._build = build
        self._cluster = ServeCluster(application, build, ingress, stage)
        self._lock = asyncio.Lock()
        self._operations: dict[str, Operation] = {}
        self._current: Operation | None = None
        self._user_config: Mapping[str, Any] | None = None
        self._changed = asyncio.Event()
        self._tasks = {asyncio.create_task(self._leave_with_graph())}
        if ray.get_runtime_context().was_current_actor_reconstructed:
            self._spawn(
                self._begin("recovery", lambda rollout, _: asyncio.sleep(0, rollout.settle), waits=True)
            )

    async def apply(self, args: Mapping[str, Any], is_dry_run: bool) -> Operation | Failure:
        plan = partial(self._plan, args, is_operator=False)
        return await self._begin("apply", plan, is_dry_run=is_dry_run)

    async def take_user_config(self, config: Mapping[str, Any]) -> None:
        """Every ingress replica passes it on, also one that starts long after."""

        async def plan(rollout: Rollout, operation: Operation) -> Work:
            await rollout.publish(replace(rollout.state, user_config=config))
            return await self._plan(
                given(rollout.state.deployed) | {**config}, rollout, operation, is_operator=True
            )

        if config != self._user_config:
            self._user_config = config
            self._spawn(self._begin("user_config", plan, waits=True))

    async def load(self, name: str) -> Operation | Failure:
        async def plan(rollout: Rollout, operation: Operation) -> Work:
            return partial(applying.load, rollout, name, check_model)

        return await self._begin(f"load {name}", plan, waits=True)

    async def unload(self, name: str) -> Operation | Failure:
        async def plan(rollout: Rollout, operation: Operation) -> Work:
            return partial(applying.unload, rollout, name)

        return await self._begin(f"unload {name}", plan, waits=True)

    async def watch(self, operation_id: str | None, num_seen: int | None) -> Operation | None:
        """With no id, the latest. Waits a while if it is running and has only `num_seen` steps."""
        operation = self._operations.get(operation_id) if operation_id else self._current
        if operation and operation.state == "running" and len(operation.steps) == num_seen:
            waiting = asyncio.ensure_future(self._changed.wait())
            await asyncio.wait([waiting], timeout=_WATCH_S)
            waiting.cancel()
        return operation

    async def _plan(
        self, args: Mapping[str, Any], rollout: Rollout, operation: Operation, *, is_operator: bool
    ) -> Work:
        wanted = await asyncio.to_thread(read_wanted, rollout.state, args, is_operator=is_operator)
        changes = find_changes(rollout.state, wanted, await self._find_failing(rollout.state))
        checked = await applying.check_changes(changes, check_model)
        operation.changes = list(map(PlannedChange.describe, changes))
        return partial(applying.apply, rollout, wanted, changes, checked)

    async def _find_failing(self, state: FleetState) -> list[str]:
        counts = {name_of(m): await self._cluster.count(m) for m in state.models if isinstance(m, Revision)}
        return [name for name, found in counts.items() if found.failure and not found.num_ready]

    async def _begin(
        self,
        kind: str,
        plan: Callable[[Rollout, Operation], Awaitable[Work]],
        *,
        waits: bool = False,
        is_dry_run: bool = False,
    ) -> Operation | Failure:
        if self._lock.locked() and not waits:
            return Failure("overloaded", "another change is under way; `stopline status` shows it")
        await self._lock.acquire()
        operation = Operation.begin(kind)
        try:
            rollout = Rollout(self._cluster, await self._read_state(), partial(self._say, operation))
            work = await plan(rollout, operation)
        except Exception as error:
            self._lock.release()
            reason = _explain(error)
            if waits:  # its caller may not be there to hear
                self._keep(operation)
                self._end(operation, reason)
            return Failure("unavailable" if isinstance(error, ServingError) else "invalid", reason)
        if is_dry_run:
            self._lock.release()
            operation.state = "planned"
        else:
            self._keep(operation)
            self._spawn(self._run(operation, rollout, work))
        return operation

    async def _run(self, operation: Operation, rollout: Rollout, work: Work) -> None:
        reason = None
        try:
            try:
                await work()
            finally:
                await rollout.settle()
                await self._cluster.delete_strays(rollout.state)
        except Exception as error:
            reason = _explain(error)
        finally:
            self._lock.release()
        self._end(operation, reason)

    async def _read_state(self) -> FleetState:
        _, value = await self._cluster.coordinator.call("watch_config", self._build, STATE, 0)
        if value is None:
            raise ServingError("unavailable", "the server's state is being restored; try again")
        state: FleetState = await asyncio.to_thread(pickle.loads, value)
        self._cluster.follow(state)
        return state

    def _keep(self, operation: Operation) -> None:
        self._current = self._operations[operation.id] = operation
        if len(self._operations) > _NUM_KEPT:
            del self._operations[next(iter(self._operations))]

    def _say(self, operation: Operation, step: str) -> None:
        logger.info("%s: %s", operation.kind, step)
        operation.steps.append(step)
        self._notify()

    def _end(self, operation: Operation, error: str | None) -> None:
        if error:
            logger.error("%s failed: %s", operation.kind, error)
        operation.state, operation.error = "failed" if error else "done", error
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _spawn(self, work: Awaitable[Any]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def _leave_with_graph(self) -> None:
        """Serve does not know that the applications which this made are parts of another."""
        while True:
            await asyncio.sleep(_CHECK_GRAPH_EVERY_S)
            try:
                if await self._cluster.is_over():
                    for task in self._tasks - {asyncio.current_task()}:
                        task.cancel()
                    await self._cluster.delete_strays(None)
                    break
            except Exception as error:
                logger.warning("Serve's controller did not answer: %s", one_line(error))
        ray.kill(ray.get_runtime_context().current_actor)


def _explain(error: Exception) -> str:
    if isinstance(error, (StartupError, ServingError)):
        return str(error)
    logger.error("A change met an error.", exc_info=error)
    return f"{type(error).__name__}: {one_line(error)}"
