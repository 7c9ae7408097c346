"""Puts stored items in the places where a request only names them."""

from typing import Any, NamedTuple

from stopline.app.api.adapters import AdaptedService
from stopline.app.api.generation.reply import Json
from stopline.app.api.generation.translation import translate_body
from stopline.app.api.http.body import run_sized
from stopline.app.api.http.middleware import Arrival
from stopline.app.api.openai.responses.items import Item
from stopline.app.api.openai.responses.request import Links, ResponsesRequest
from stopline.app.api.openai.responses.stored.items import from_stored, to_stored
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import Items, Strict, parse
from stopline.app.ingress.service import Service
from stopline.app.store import errors
from stopline.app.store.client import Store
from stopline.app.store.sql import responses
from stopline.app.store.sql.items import StoredItem
from stopline.app.store.sql.responses import ResponseInput
from stopline.deployments.messages import Request
from stopline.deployments.messages.config import Limits


class ResolvedBody(NamedTuple):
    fields: Json  # the body, with each `item_reference` replaced by its item
    inherited: list[StoredItem]  # from the previous response or the conversation
    num_bytes: int  # of both


class Asked(NamedTuple):
    body: ResponsesRequest
    request: Request
    service: Service


class _Inherited(Strict):
    history: Items[Item]


async def look_up(
    fields: Json, num_bytes: int, store: Store, tenant: str, limits: Limits, key: str = "input"
) -> ResolvedBody:
    """It asks the store only if the body names something. `key` is the field that has the items."""
    links = parse(Links, fields)
    sent = fields[key] if isinstance(fields.get(key), list) else []
    referred = {place: name for place, item in enumerate(sent) if (name := _referred_id(item)) is not None}
    if not (field := links.link_field or next((f"{key}[{place}]" for place in referred), None)):
        return ResolvedBody(fields, [], num_bytes)
    if not store.is_on:
        raise errors.turned_off(field, "send the whole conversation, as clients do with store: false")
    names = links.previous_response_id or None, links.conversation_id, list(referred.values())
    inherited, found = await store.run(tenant, responses.read_context, *names, int(limits.max_body_size))
    for place, name in referred.items():
        if name not in found:
            raise errors.not_found("item", name, f"{key}[{place}]")
    filling = [found[name] for name in referred.values()]
    num_bytes += sum(len(item.body) for item in inherited + filling)

    def fill() -> Json:
        filled = dict(zip(referred, from_stored(filling), strict=True))
        return fields | {key: [filled.get(place, item) for place, item in enumerate(sent)]}

    return ResolvedBody(await run_sized(num_bytes, fill) if referred else fields, inherited, num_bytes)


def _referred_id(item: Any) -> str | None:
    """A reference may leave out its type."""
    if not isinstance(item, dict) or not isinstance(item.get("id"), str):
        return None
    kind = item.get("type")
    return item["id"] if kind == "item_reference" or (kind is None and "role" not in item) else None


async def translate_context(context: ResolvedBody, arrived: Arrival, models: ModelRegistry) -> Asked:
    def translate() -> Asked:
        body = parse(ResponsesRequest, context.fields)
        if body.link_field:
            body.inherit(parse(_Inherited, {"history": from_stored(context.inherited)}).history)
        return Asked(*translate_body(body, arrived, models))

    asked = await run_sized(context.num_bytes, translate)
    if isinstance(asked.service, AdaptedService):
        return asked._replace(request=await asked.service.attach(asked.request))
    return asked


async def make_turn(context: ResolvedBody, body: ResponsesRequest) -> ResponseInput:
    sent = context.fields.get("input") or []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else sent
    own = await run_sized(context.num_bytes, lambda: to_stored(items, first_place=len(context.inherited)))
    return ResponseInput(context.inherited, own, body.conversation_id)
