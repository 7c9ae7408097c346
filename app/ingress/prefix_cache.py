"""`/reset_prefix_cache`, which must reach every engine group of every model."""

import asyncio
from collections.abc import Sequence

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.responses import JsonResponse
from stopline.deployments.serving.ray_compat import can_broadcast
from stopline.deployments.serving.replica_counts import ReplicaCounts

_COUNT_WAIT_S = 10.0


def routes(engines: Sequence[DeploymentHandle], counts: ReplicaCounts) -> list[BaseRoute]:
    async def reset(engine: DeploymentHandle) -> None:
        if not (num_groups := await counts.count_running(engine.deployment_name)):
            return  # a call would start a group
        if can_broadcast(engine):
            for result in await engine.broadcast("reset_prefix_cache").results_async(return_exceptions=True):
                if isinstance(result, Exception) and not isinstance(result, RayActorError):
                    raise result  # whereas a dead group's cache has gone with it
        elif num_groups == 1:
            await engine.reset_prefix_cache.remote()
        else:
            raise HttpError(501, "this version of Ray cannot call every engine group; upgrade it")

    async def reset_prefix_cache(request: Request) -> Response:
        """Makes every engine group forget the prompts that it has cached."""
        if not await counts.recount(_COUNT_WAIT_S):
            raise HttpError(503, "Serve's controller did not say which engine groups are running")
        try:
            await asyncio.gather(*map(reset, engines))
        except DeploymentUnavailableError as error:
            raise HttpError(503, "an engine group is being replaced") from error
        return JsonResponse({"success": True})

    return [Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"])]
