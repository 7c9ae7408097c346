"""The routes under `/v1/responses`."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.http.body import parse_json, read_body, run_sized
from stopline.app.api.http.keys import Keys, name_tenant
from stopline.app.api.http.middleware import arrival
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.query import read_number
from stopline.app.api.http.responses import JsonResponse
from stopline.app.api.openai.responses.counting import count_input
from stopline.app.api.openai.responses.request import ResponsesRequest
from stopline.app.api.openai.responses.stored import conversations
from stopline.app.api.openai.responses.stored.background import BackgroundResponses
from stopline.app.api.openai.responses.stored.context import Asked, ResolvedBody, look_up, translate_context
from stopline.app.api.openai.responses.stored.items import read_paging, show_page
from stopline.app.api.openai.responses.stored.log import EventLog
from stopline.app.api.openai.responses.stored.reply import from_record, make_reply
from stopline.app.api.registry import ModelRegistry
from stopline.app.store import errors
from stopline.app.store.sql import background, responses
from stopline.app.store.worker import Worker


def routes(models: ModelRegistry, keys: Keys, worker: Worker) -> list[BaseRoute]:
    store, log = worker.store, EventLog(worker)
    in_background = BackgroundResponses(models, keys, worker, log)

    async def read(http: Request) -> tuple[Asked, ResolvedBody]:
        data = await read_body(http, models.settings)
        fields = await run_sized(len(data), lambda: parse_json(data, models.settings))
        context = await look_up(fields, len(data), store, name_tenant(), models.settings)
        return await translate_context(context, arrival(http), models), context

    def stop(response_id: str) -> None:
        worker.interrupt(response_id)
        log.notify(response_id)

    @takes(ResponsesRequest)
    async def create(http: Request) -> Response:
        """Answers a conversation in the Responses form."""
        asked, context = await read(http)
        if not asked.body.background:
            return await make_reply(asked, context, store).respond()
        if not store.is_on:
            raise errors.turned_off("background")
        queued = await in_background.begin(name_tenant(), asked, context)
        return log.stream(name_tenant(), queued["id"]) if asked.body.stream else JsonResponse(queued)

    @takes(ResponsesRequest)
    async def count_tokens(http: Request) -> Response:
        """How many tokens the model would see."""
        (_, request, service), _ = await read(http)
        num_tokens = await count_input(request, service)
        return JsonResponse({"object": "response.input_tokens", "input_tokens": num_tokens})

    async def retrieve(http: Request) -> Response:
        """A stored response. With `stream=true`, a background response's events past `starting_after`."""
        name = http.path_params["response_id"]
        if http.query_params.get("stream", "").lower() in ("true", "1"):
            return log.stream(name_tenant(), name, read_number(http, "starting_after", -1, range(-1, 2**31)))
        return JsonResponse(from_record(await store.run(name_tenant(), responses.get, name)))

    async def delete(http: Request) -> Response:
        """Deletes a stored response, and stops it if it is running."""
        await store.run(name_tenant(), responses.delete, name := http.path_params["response_id"])
        stop(name)
        return JsonResponse({"id": name, "object": "response", "deleted": True})

    async def cancel(http: Request) -> Response:
        """Stops a background response."""
        record = await store.run(name_tenant(), background.cancel, http.path_params["response_id"])
        stop(record.id)
        return JsonResponse(from_record(record))

    async def list_input(http: Request) -> Response:
        """A page of the items that a response was given, by `limit`, `order` and `after`."""
        page = await store.run(
            name_tenant(), responses.read_input, http.path_params["response_id"], read_paging(http)
        )
        return JsonResponse(show_page(page))

    return [
        Route("/v1/responses", create, methods=["POST"]),
        Route("/v1/responses/input_tokens", count_tokens, methods=["POST"]),
        Route("/v1/responses/{response_id}", retrieve),
        Route("/v1/responses/{response_id}", delete, methods=["DELETE"]),
        Route("/v1/responses/{response_id}/cancel", cancel, methods=["POST"]),
        Route("/v1/responses/{response_id}/input_items", list_input),
        *conversations.routes(models, store),
    ]
