"""Which stages have replicas. It asks Serve's controller, so that asking never counts as load on a stage."""

import asyncio
import logging
import time

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatus

logger = logging.getLogger("ray.serve")

_FRESH_S = 0.5
_ANSWER_WAIT_S = 1.0


class ReplicaCounts:
    """Requests need no controller, so while it is slow or away the last count stands."""

    def __init__(self) -> None:
        self._application = serve.get_replica_context().app_name
        self._states: dict[str, dict[str, int]] | None = None
        self._counting: asyncio.Future[bool] | None = None
        self._counted_at = float("-inf")
        self.is_deploying = True  # the application, at the last count

    async def is_running(self, deployment: str) -> bool:
        return await self.count_running(deployment) > 0

    async def count_running(self, deployment: str) -> int:
        for counted in (await asyncio.wait([self._recount(_FRESH_S)], timeout=_ANSWER_WAIT_S))[0]:
            counted.result()
        return (self._states or {}).get(deployment, {}).get("RUNNING", 0)

    async def recount(self, wait_s: float) -> bool:
        """Whether the controller answered in time, for a caller that cannot do with the last count."""
        counted, _ = await asyncio.wait([self._recount(0)], timeout=wait_s)
        return any(each.result() for each in counted)

    def had_none(self, deployment: str, max_age_s: float) -> bool:
        """Whether the last count found no replica running or draining. Never waits for a new one."""
        self._recount(max_age_s)
        if self._states is None:
            return False
        return {"RUNNING", "PENDING_MIGRATION", "STOPPING"}.isdisjoint(self._states.get(deployment, ()))

    def _recount(self, max_age_s: float) -> asyncio.Future[bool]:
        is_old = time.monotonic() - self._counted_at >= max_age_s
        if self._counting is None or (self._counting.done() and is_old):
            self._counted_at = time.monotonic()
            self._counting = asyncio.ensure_future(asyncio.to_thread(self._count))
        return self._counting

    def _count(self) -> bool:
        try:
            application = serve.status().applications.get(self._application)
        except (RayError, RayServeException) as error:
            logger.warning("Serve's controller did not answer: %s", error)
            return False
        if application is not None:  # or it is being deleted
            self.is_deploying = application.status == ApplicationStatus.DEPLOYING
            self._states = {
                name: {state: count for state, count in stage.replica_states.items() if count}
                for name, stage in application.deployments.items()
            }
        return True
