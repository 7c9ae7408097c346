"""Keeps a replica whose files are not the pinned ones from joining a stage that is serving."""

import asyncio
import logging

from ray import serve

from stopline.deployments.model.files.pin import FilesChangedError
from stopline.deployments.serving.replica_counts import ReplicaCounts

logger = logging.getLogger("ray.serve")

_ANSWER_WAIT_S = 30
_PAUSE_S = 10  # Serve starts the next replica as soon as this one has failed


async def stay_out_if_changed(model_name: str, error: Exception) -> None:
    """Raises `error` if it is that, and the stage has other replicas: a stand-in would take their calls."""
    if not isinstance(error, FilesChangedError):
        return
    census = ReplicaCounts()
    has_count = await census.recount(_ANSWER_WAIT_S)
    if not has_count or await census.is_running(serve.get_replica_context().deployment):
        logger.error("This replica does not join those that serve %s: %s", model_name, error)
        await asyncio.sleep(_PAUSE_S)
        raise error
