"""What becomes of a replica that fails to load its model.

A replica that raises can fail the whole application's deployment. So in a server with other models it
starts all the same, and callers get its reason while no other replica has loaded the model.
"""

import asyncio
import logging
import time

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatus

from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.pin import FilesChangedError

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
        has_others, is_deploying = await _read_status()
        # A deploy ends only once all its replicas have started, and the others may have failed alike.
        if has_others and (has_other_files or not is_deploying):
            logger.error("This replica does not join those that serve %s: %s", model_name, error)
            await asyncio.sleep(_PAUSE_S)
            raise error
    if is_alone:
        raise error
    return FailedLoad(model_name, error)


async def _read_status() -> tuple[bool, bool]:
    """Whether this deployment may have a running replica, and whether its application is being deployed."""
    context = serve.get_replica_context()
    try:
        status = await asyncio.wait_for(asyncio.to_thread(serve.status), _ANSWER_WAIT_S)
        application = status.applications[context.app_name]
        states = application.deployments[context.deployment].replica_states
    except (RayError, RayServeException, asyncio.TimeoutError, KeyError):
        return True, True
    num_running = sum(count for state, count in states.items() if state == "RUNNING")
    return num_running > 0, application.status == ApplicationStatus.DEPLOYING
