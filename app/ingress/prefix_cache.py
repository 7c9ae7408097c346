"""`/reset_prefix_cache`, which must reach every engine group of every model."""

import asyncio
from collections.abc import Sequence

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.responses import JsonResponse
from stopline.deployments.serving.census import Census


def routes(engines: Sequence[DeploymentHandle], census: Census) -> list[BaseRoute]:
    async def reset(engine: DeploymentHandle) -> None:
        if not (num_groups := await census.count_running(engine.deployment_name)):
            return  # a call would start a group
        if hasattr(engine, "broadcast"):
            for result in await engine.broadcast("reset_prefix_cache").results_async(return_exceptions=True):
                if isinstance(result, Exception) and not isinstance(result, RayActorError):
                    raise result  # whereas a dead group's cache has gone with it
        elif num_groups == 1:
            await engine.reset_prefix_cache.remote()
        else:
            raise HttpError(501, "this version of Ray cannot call every engine group; upgrade it")

    async def reset_prefix_cache(request: Request) -> Response:
        """Makes every engine group forget the prompts that it has cached."""
        await asyncio.gather(*map(reset, engines))
        return JsonResponse({"success": True})

    return [Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"])]
