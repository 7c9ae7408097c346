"""The routes of an RL trainer: SGLang's for new weights, and vLLM's to pause and to sleep."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from stopline.app.api.adapters import AdaptedService
from stopline.app.api.http.body import read_request
from stopline.app.api.http.errors import STATUSES
from stopline.app.api.http.guard import admin_route
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import Body, NeutralValues, parse
from stopline.app.ingress.control import ModelControl
from stopline.deployments.messages.control import DesiredState, PauseMode, SleepTag
from stopline.deployments.messages.errors import RequestError, ServingError

QueryType = TypeVar("QueryType", bound="_Query")


def _number_to_text(value: object) -> object:
    return str(value) if type(value) is int else value


class UpdateRequest(Body):
    model_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
    """A checkpoint's folder under `weights_root`, absolute or relative to it."""
    weight_version: Annotated[
        Annotated[str, Field(pattern=r"^[ -~]{1,256}$")] | None, BeforeValidator(_number_to_text)
    ] = None
    """What replies call these weights. Unset, their fingerprint."""
    model: str | None = None
    """Which model, if several have a `weights_root`."""
    abort_all_requests: bool = False
    """End the answers under way, rather than wait for them."""
    load_format: Literal["auto", "safetensors"] = "auto"

    # The cache is always flushed, memory given back and graphs captured.
    bookkeeping = frozenset({"flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step", "rid"})
    unsupported: ClassVar[NeutralValues] = dict.fromkeys(
        ("is_async", "keep_pause", "trust_remote_code"), (False,)
    )


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None  # without it, every model


class _PauseQuery(_Query):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False  # vLLM's older way to say `mode=wait`
    clear_cache: bool = True


class _SleepQuery(_Query):
    level: int = Field(1, ge=1, le=2)
    mode: PauseMode = "abort"


class _WakeQuery(_Query):
    tags: list[SleepTag] = Field(default_factory=list)


async def _read_query(http: Request, kind: type[QueryType]) -> QueryType:
    """A `model` in the body that went unread would stop every model."""
    body = b""
    async for chunk in http.stream():
        if (body := body + chunk.strip()) not in (b"", b"{", b"{}", b"null"):
            raise RequestError(f"{http.url.path} takes its options in the query string, and no body")
    values: dict[str, object] = dict(http.query_params)
    if "tags" in values:
        values["tags"] = http.query_params.getlist("tags")
    if unknown := values.keys() - kind.model_fields.keys():
        raise RequestError(
            f"unknown parameter {min(unknown)[:64]!r}; there are {', '.join(kind.model_fields)}"
        )
    return parse(kind, values)


def routes(models: ModelRegistry, list_controls: Callable[[], Sequence[ModelControl]]) -> list[BaseRoute]:
    def find(name: str | None) -> list[ModelControl]:
        if name is None:
            return [each for each in list_controls() if models.has(each.settings.model_names[0])]
        if isinstance(service := models.find(name), AdaptedService):
            raise RequestError(f"{name!r} is an adapter: name its model, {service.parent!r}", "model")
        own_name = service.settings.model_names[0]
        return [each for each in list_controls() if each.settings.model_names[0] == own_name]

    def find_one(name: str | None) -> ModelControl:
        found = find(name)
        found = [each for each in found if each.settings.weights_root] or found
        if len(names := {each.settings.model_names[0] for each in found}) != 1:
            raise RequestError(f"model must be one of: {', '.join(sorted(names)) or 'none'}", "model")
        if len(found) > 1:
            raise ServingError("overloaded", "the model's groups are being replaced; try again afterwards")
        return found[0]

    async def on_each(query: _Query, act: Callable[[ModelControl], Awaitable[None]], status: str) -> Response:
        await asyncio.gather(*map(act, find(query.model)))
        return JsonResponse({"status": status})

    async def read_states(http: Request) -> list[DesiredState]:
        return await asyncio.gather(*(each.read() for each in find((await _read_query(http, _Query)).model)))

    @takes(UpdateRequest)
    async def update_weights(http: Request) -> Response:
        """Returns once every group serves the checkpoint's weights. If one cannot, all keep the old ones."""
        try:
            body = await read_request(http, UpdateRequest, models.settings)
            control = find_one(body.model)
            weights = await control.update(
                body.model_path, body.weight_version, aborts=body.abort_all_requests
            )
        except ServingError as error:
            status = 409 if error.failure.kind == "overloaded" else STATUSES[error.failure.kind]
            return JsonResponse({"success": False, "message": str(error), "num_paused_requests": 0}, status)
        return JsonResponse(
            {
                "success": True,
                "message": f"Every group serves the weights in {weights.folder}.",
                "num_paused_requests": 0,  # no answer is carried over to other weights
                "weight_version": weights.version,
                "system_fingerprint": weights.fingerprint,
            }
        )

    async def get_weight_version(http: Request) -> Response:
        """The version of the weights in force."""
        state = await find_one((await _read_query(http, _Query)).model).read()
        return JsonResponse({"weight_version": state.weights.version})

    async def pause(http: Request) -> Response:
        """Holds new requests until `/resume`. `mode` is `abort`, `wait` or `keep`, for those under way."""
        query = await _read_query(http, _PauseQuery)
        mode = "wait" if query.wait_for_inflight_requests else query.mode
        return await on_each(query, lambda each: each.pause(mode, clears_cache=query.clear_cache), "paused")

    async def resume(http: Request) -> Response:
        """Ends a pause."""
        return await on_each(await _read_query(http, _Query), ModelControl.resume, "resumed")

    async def is_paused(http: Request) -> Response:
        """Whether a model is paused."""
        return JsonResponse({"is_paused": any(state.is_paused for state in await read_states(http))})

    async def sleep(http: Request) -> Response:
        """Gives back the GPUs' memory until `/wake_up`. At `level=1` the weights wait in main memory."""
        query = await _read_query(http, _SleepQuery)
        return await on_each(query, lambda each: each.sleep(query.level, query.mode), "sleeping")

    async def wake_up(http: Request) -> Response:
        """Ends a sleep, or with `tags` only that of the `weights` or the `kv_cache`."""
        query = await _read_query(http, _WakeQuery)
        return await on_each(query, lambda each: each.wake_up(query.tags), "woken")

    async def is_sleeping(http: Request) -> Response:
        """Whether any part of a model is asleep."""
        return JsonResponse({"is_sleeping": any(state.asleep for state in await read_states(http))})

    return [
        admin_route("/update_weights_from_disk", update_weights),
        admin_route("/get_weight_version", get_weight_version, ["GET"]),
        admin_route("/pause", pause),
        admin_route("/resume", resume),
        admin_route("/is_paused", is_paused, ["GET"]),
        admin_route("/sleep", sleep),
        admin_route("/wake_up", wake_up),
        admin_route("/is_sleeping", is_sleeping, ["GET"]),
    ]
