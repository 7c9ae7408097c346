"""What becomes of a replica that fails to load its model.

A replica that raises can fail the whole application's deployment. So in a server with other models it
starts all the same, and refuses its calls. But it must not take calls from replicas that did load.
"""

import asyncio
import logging
import time

from ray import serve

from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.pin import FilesChangedError
from stopline.deployments.serving.replica_counts import ReplicaCounts

logger = logging.getLogger("ray.serve")

RETRY_S = 300.0
_ANSWER_WAIT_S = 30
_PAUSE_S = 10  # Serve starts the next replica as soon as this one has failed


class FailedLoad:
    def __init__(self, model_name: str, error: Exception) -> None:
        # Only an unforeseen error has its traceback logged.
        logger.error("Not serving %s: %s", model_name, error, exc_info=not isinstance(error, StartupError))
        self.failure = Failure("unavailable", f"model {model_name!r} failed to load: {error}")
        self._retry_at = time.monotonic() + RETRY_S

    def check_health(self) -> None:
        """Fails after a while, so that Serve tries again with another replica."""
        if time.monotonic() > self._retry_at:
            raise RuntimeError(self.failure.message)


async def fail_load(
    model_name: str, error: Exception, *, is_alone: bool, is_shared: bool = False
) -> FailedLoad:
    """Raises `error` unless the replica is to start. One that `is_shared` serves the other models too."""
    has_other_files = isinstance(error, FilesChangedError)
    if has_other_files or not (is_alone or is_shared):
        counts = ReplicaCounts()
        has_count = await counts.recount(_ANSWER_WAIT_S)
        has_others = not has_count or await counts.is_running(serve.get_replica_context().deployment)
        # A deploy ends only once all its replicas have started, and the others may have failed alike.
        if has_others and (has_other_files or not counts.is_deploying):
            logger.error("This replica does not join those that serve %s: %s", model_name, error)
            await asyncio.sleep(_PAUSE_S)
            raise error
    if is_alone:
        raise error
    return FailedLoad(model_name, error)
