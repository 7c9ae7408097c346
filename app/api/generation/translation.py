"""From a body's fields to the `Request` that it means, and the model that is to answer it."""

from typing import Any, TypeVar

from msgspec.structs import replace
from starlette.requests import Request as HttpRequest

from stopline.app.api.adapters import AdaptedService
from stopline.app.api.generation.refusals import check_early
from stopline.app.api.http.body import parse_json, read_body, run_sized
from stopline.app.api.http.middleware import Arrival, arrival
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.options import GenerationBody
from stopline.app.api.schema.validation import parse, warn_unknown
from stopline.app.ingress.service import Service
from stopline.deployments.messages import ChatPrompt, Request
from stopline.deployments.messages.parts import without_images

BodyType = TypeVar("BodyType", bound=GenerationBody)


def translate(
    kind: type[BodyType], fields: dict[str, Any], arrived: Arrival, models: ModelRegistry
) -> tuple[BodyType, Request, Service]:
    return translate_body(parse(kind, fields), arrived, models)


def translate_body(
    body: BodyType, arrived: Arrival, models: ModelRegistry
) -> tuple[BodyType, Request, Service]:
    service = models.find(body.model)
    warn_unknown(body.unknown_fields)
    request = body.to_request(arrived, service.settings)
    if not service.model.takes_images:
        prompts = [without_images(each) if isinstance(each, ChatPrompt) else each for each in request.prompts]
        request = replace(request, prompts=prompts)
    check_early(request, service, body.sent_names)
    return body, request, service


async def read_generation(
    http: HttpRequest, kind: type[BodyType], models: ModelRegistry
) -> tuple[BodyType, Request, Service]:
    models.check_room()
    data = await read_body(http, models.settings)
    body, request, service = await run_sized(
        len(data), lambda: translate(kind, parse_json(data, models.settings), arrival(http), models)
    )
    if isinstance(service, AdaptedService):  # a reply's head names the adapter's files
        request = await service.attach(request)
    return body, request, service
