"""`/reset_prefix_cache`, which must reach every engine group of every model."""

import asyncio
import secrets
from collections.abc import Callable, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.responses import JsonResponse
from stopline.deployments.channel import Pool
from stopline.deployments.messages.methods import RESET_PREFIX_CACHE


def routes(list_engines: Callable[[], Sequence[Pool]]) -> list[BaseRoute]:
    async def reset_prefix_cache(request: Request) -> Response:
        """Makes every engine group forget the prompts that it has cached."""
        salt = secrets.token_bytes(16)  # one for all, so that they can go on sharing blocks
        await asyncio.gather(*(groups.broadcast(RESET_PREFIX_CACHE, salt) for groups in list_engines()))
        return JsonResponse({"success": True})

    return [Route("/reset_prefix_cache", reset_prefix_cache, methods=["POST"])]
