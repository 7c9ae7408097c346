"""Which stages have replicas. It asks Serve's controller, so that asking never counts as load on a stage."""

import asyncio
import time

from ray import serve

_LIFETIME_S = 0.5


class Census:
    def __init__(self) -> None:
        self._application = serve.get_replica_context().app_name
        self._lock = asyncio.Lock()
        self._states: dict[str, set[str]] = {}
        self._taken_at = -_LIFETIME_S

    async def is_running(self, deployment: str) -> bool:
        return "RUNNING" in await self._find_states(deployment)

    async def is_running_or_draining(self, deployment: str) -> bool:
        return bool({"RUNNING", "PENDING_MIGRATION", "STOPPING"} & await self._find_states(deployment))

    async def _find_states(self, deployment: str) -> set[str]:
        async with self._lock:
            if time.monotonic() - self._taken_at >= _LIFETIME_S:
                self._states = await asyncio.to_thread(self._ask_controller)
                self._taken_at = time.monotonic()
        return self._states.get(deployment, set())

    def _ask_controller(self) -> dict[str, set[str]]:
        application = serve.status().applications.get(self._application)
        return {
            name: {state for state, count in overview.replica_states.items() if count}
            for name, overview in (application.deployments if application else {}).items()
        }
