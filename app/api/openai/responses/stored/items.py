"""Items on their way into the store, and back out as OpenAI lists them."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from starlette.requests import Request

from stopline.app.api.generation.reply import Json
from stopline.app.api.http.query import read_number
from stopline.app.api.http.responses import encode_json
from stopline.app.store.sql.items import ItemPage, Paging, StoredItem
from stopline.app.store.sql.transaction import is_storable
from stopline.deployments.messages.errors import RequestError

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_DEFAULT_PAGE, _MAX_PAGE = 20, 100


def to_stored(items: Iterable[Json], scope: str = "", first_place: int = 0) -> list[StoredItem]:
    """An item without an id gets one from its place and itself, so the same again if it is sent again."""
    stored = []
    for place, item in enumerate(items, first_place):
        body, name = encode_json(item), item.get("id")
        if not (name and isinstance(name, str) and is_storable(name)):
            digest = hashlib.blake2b(f"{scope} {place} ".encode() + body, digest_size=16).hexdigest()
            name = f"{_ID_PREFIXES.get(item.get('type') or 'message', 'item')}_{digest}"
        stored.append(StoredItem(name, body))
    return stored


def from_stored(items: Iterable[StoredItem]) -> list[Json]:
    return [msgspec.json.decode(item.body) for item in items]


def show(stored: StoredItem) -> Json:
    """With the fields that a client may leave out of an item, and takes for granted in a list."""
    sent = {name: value for name, value in msgspec.json.decode(stored.body).items() if value is not None}
    item = {"status": "completed", **sent, "type": sent.get("type") or "message", "id": stored.id}
    if item["type"] == "message":
        parts = [item["content"]] if isinstance(item["content"], str) else item["content"]
        item["content"] = [_show_part(part, item["role"]) for part in parts]
    return item


def _show_part(part: Any, role: str) -> Json:
    if isinstance(part, str):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": part}
    defaults: Json = {"output_text": {"annotations": []}, "input_image": {"detail": "auto"}}
    return defaults.get(part["type"], {}) | part


def show_page(page: ItemPage) -> Json:
    ids: Sequence[str] = [item.id for item in page.items] or [""]
    data = list(map(show, page.items))
    return {"object": "list", "data": data, "first_id": ids[0], "last_id": ids[-1], "has_more": page.has_more}


def read_paging(http: Request) -> Paging:
    order = http.query_params.get("order", "desc")
    if order not in ("asc", "desc"):
        raise RequestError("order must be 'asc' or 'desc'", "order")
    limit = read_number(http, "limit", _DEFAULT_PAGE, range(1, _MAX_PAGE + 1))
    return Paging(limit, "asc" if order == "asc" else "desc", http.query_params.get("after"))
