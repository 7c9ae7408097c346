"""The routes under `/v1/conversations`."""

from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from stopline.app.api.chat.tools import Toolbox
from stopline.app.api.generation.reply import Json
from stopline.app.api.http.body import parse_json, read_body, read_request, run_sized
from stopline.app.api.http.keys import name_tenant
from stopline.app.api.http.openapi import takes
from stopline.app.api.http.responses import JsonResponse, encode_json
from stopline.app.api.openai.responses.items import History, Item
from stopline.app.api.openai.responses.stored.context import look_up
from stopline.app.api.openai.responses.stored.items import read_paging, show, show_page, to_stored
from stopline.app.api.openai.responses.stored.reply import new_key
from stopline.app.api.registry import ModelRegistry
from stopline.app.api.schema.validation import Body, Items, parse, warn_unknown
from stopline.app.store.client import Store
from stopline.app.store.sql import conversations
from stopline.app.store.sql.conversations import StoredConversation
from stopline.app.store.sql.items import ItemPage, StoredItem

_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]


class ConversationUpdate(Body):
    metadata: dict[_Key, _Value] = Field(default_factory=dict, max_length=16)


class NewItems(Body):
    items: Items[Item]


class NewConversation(ConversationUpdate, NewItems):
    items: Items[Item] = Field(default_factory=list)

    bookkeeping = Body.bookkeeping | {"safety_identifier"}


WithItems = TypeVar("WithItems", bound=NewItems)


def routes(models: ModelRegistry, store: Store) -> list[BaseRoute]:
    async def run(http: Request, work: Any, *arguments: Any) -> Any:
        return await store.run(name_tenant(), work, *http.path_params.values(), *arguments)

    async def read_items(http: Request, kind: type[WithItems]) -> tuple[WithItems, list[StoredItem]]:
        limits = models.settings
        data = await read_body(http, limits) or b"{}"
        sent = await run_sized(len(data), lambda: parse_json(data, limits))
        fields, _, num_bytes = await look_up(sent, len(data), store, name_tenant(), limits, "items")

        def check() -> tuple[WithItems, list[StoredItem]]:
            body = parse(kind, fields)
            warn_unknown(body.unknown_fields)
            History(body.items, Toolbox([]), limits, "items")  # or a bad item would fail every later response
            return body, to_stored(fields.get("items") or [], scope=new_key())

        return await run_sized(num_bytes, check)

    @takes(NewConversation)
    async def create(http: Request) -> Response:
        """Begins a conversation, which responses then read and add to."""
        body, items = await read_items(http, NewConversation)
        name, metadata = f"conv_{new_key()}", encode_json(body.metadata)
        return _describe(await run(http, conversations.create, name, metadata, items))

    async def retrieve(http: Request) -> Response:
        """A conversation's metadata."""
        return _describe(await run(http, conversations.get))

    @takes(ConversationUpdate)
    async def update(http: Request) -> Response:
        """Replaces a conversation's metadata."""
        body = await read_request(http, ConversationUpdate, models.settings)
        return _describe(await run(http, conversations.update, encode_json(body.metadata)))

    async def delete(http: Request) -> Response:
        """Deletes a conversation and its items."""
        await run(http, conversations.delete)
        name = http.path_params["conversation_id"]
        return JsonResponse({"id": name, "object": "conversation.deleted", "deleted": True})

    @takes(NewItems)
    async def add_items(http: Request) -> Response:
        """Adds items to a conversation."""
        _, items = await read_items(http, NewItems)
        return JsonResponse(show_page(ItemPage(await run(http, conversations.extend, items), has_more=False)))

    async def list_items(http: Request) -> Response:
        """A page of a conversation's items, by `limit`, `order` and `after`."""
        return JsonResponse(show_page(await run(http, conversations.read_page, read_paging(http))))

    async def retrieve_item(http: Request) -> Response:
        """One item of a conversation."""
        return JsonResponse(show(await run(http, conversations.get_item)))

    async def delete_item(http: Request) -> Response:
        """Takes an item out of a conversation."""
        return _describe(await run(http, conversations.delete_item))

    one = "/v1/conversations/{conversation_id}"
    return [
        Route("/v1/conversations", create, methods=["POST"]),
        Route(one, retrieve),
        Route(one, update, methods=["POST"]),
        Route(one, delete, methods=["DELETE"]),
        Route(f"{one}/items", add_items, methods=["POST"]),
        Route(f"{one}/items", list_items),
        Route(f"{one}/items/{{item_id}}", retrieve_item),
        Route(f"{one}/items/{{item_id}}", delete_item, methods=["DELETE"]),
    ]


def _describe(conversation: StoredConversation) -> Response:
    name, created_at, metadata = conversation
    fields: Json = {"created_at": int(created_at), "metadata": msgspec.json.decode(metadata)}
    return JsonResponse({"id": name, "object": "conversation", **fields})
