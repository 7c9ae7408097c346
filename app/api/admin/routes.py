"""`/admin/status` and `/admin/apply`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from stopline.app.api.http.body import parse_json, read_body, run_sized
from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.guard import admin_route
from stopline.app.api.http.openapi import server_version, takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import Strict, parse
from stopline.app.control.operations import Control
from stopline.deployments.messages.errors import ServingError

_CHANGE_WAIT_S = 2.0


class ApplyRequest(Strict):
    model_config = ConfigDict(extra="forbid")  # a misspelt `dry_run` must not apply

    settings: dict[str, Any] = Field(min_length=1)
    """All that the server is to have, as in its config file."""
    dry_run: bool = False
    """Check them and list the changes, but make none."""


def routes(
    models: ModelRegistry, control: Control, describe: Callable[[], Awaitable[dict[str, Any]]]
) -> list[BaseRoute]:
    async def describe_change() -> object:
        """The status is needed most when the manager is starting, busy or lost."""
        try:
            return msgspec.to_builtins(await asyncio.wait_for(control.watch(), _CHANGE_WAIT_S))
        except (ServingError, asyncio.TimeoutError):
            return None

    async def get_status(request: Request) -> Response:
        """Each model's settings, latency and groups, and the latest change."""
        status, change = await asyncio.gather(describe(), describe_change())
        return JsonResponse({"version": server_version(), "time": time.time(), **status, "change": change})

    @takes(ApplyRequest)
    async def apply(request: Request) -> Response:
        """Begins to make the server match these settings. Wrong ones change nothing."""
        data, limits = await read_body(request, models.settings), models.settings
        body = await run_sized(len(data), lambda: parse(ApplyRequest, parse_json(data, limits)))
        operation = await control.apply(body.settings, is_dry_run=body.dry_run)
        return JsonResponse(msgspec.to_builtins(operation), 200 if body.dry_run else 202)

    async def get_change(request: Request) -> Response:
        """How a change is going. With `?after=N`, waits a few seconds for more than N steps or its end."""
        after = request.query_params.get("after")
        if after is not None and not (after.isdecimal() and len(after) < 10):
            raise HttpError(400, "after must be a number of steps", "after")
        operation = await control.watch(request.path_params["id"], None if after is None else int(after))
        if operation is None:
            raise HttpError(404, "this server knows of no such change; it may have been restarted")
        return JsonResponse(msgspec.to_builtins(operation))

    return [
        admin_route("/admin/status", get_status, ["GET"]),
        admin_route("/admin/apply", apply),
        admin_route("/admin/changes/{id}", get_change, ["GET"]),
    ]
