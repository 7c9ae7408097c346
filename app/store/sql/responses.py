"""Stored responses, and the history that a new one builds on."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Row, select

from stopline.app.store import errors
from stopline.app.store.sql import conversations, items, tables, tasks
from stopline.app.store.sql.items import ItemPage, Paging, StoredItem
from stopline.app.store.sql.tables import responses
from stopline.app.store.sql.transaction import Transaction, is_storable
from stopline.deployments.messages.errors import RequestError

UNFINISHED = ("queued", "in_progress")


class ResponseInput(NamedTuple):
    """What a response was given."""

    inherited: list[StoredItem]
    input: list[StoredItem]
    conversation: str | None


class StoredResponse(NamedTuple):
    id: str
    status: str
    body: bytes  # the response object as JSON, without its output
    output: list[StoredItem]


def read_context(
    tx: Transaction, previous: str | None, conversation: str | None, referred: Sequence[str], limit: int
) -> tuple[list[StoredItem], dict[str, StoredItem]]:
    """The inherited items, and those of `referred` that exist. Each of the two may have `limit` bytes."""
    inherited = []
    if previous is not None:
        if (row := tx.get(responses, previous)) is None:
            raise errors.not_found(
                "response", previous, "previous_response_id", "previous_response_not_found"
            )
        if row.status in UNFINISHED:
            raise RequestError(f"the previous response is still {row.status}", "previous_response_id")
        inherited = items.read(tx, row.last_item, limit=limit)
    elif conversation is not None:
        inherited = conversations.read(tx, conversation, limit)
    counts, num_bytes = Counter(filter(is_storable, referred)), 0
    found: dict[str, StoredItem] = {}
    for find in (items.find, conversations.find_items):
        for item in find(tx, counts.keys() - found.keys()):
            found[item.id] = item
            if (num_bytes := num_bytes + counts[item.id] * len(item.body)) > limit:
                raise errors.history_too_large(limit)
    return inherited, found


def save(tx: Transaction, turn: ResponseInput, response: StoredResponse, keeps_response: bool) -> None:
    """A finished one. Its quota was checked before it began."""
    if keeps_response:
        last_input = items.add(tx, turn.inherited + turn.input)
        links = {"last_input": last_input, "last_item": items.add(tx, response.output, after=last_input)}
        columns = {"status": response.status, "body": response.body, **links}
        tx.insert(responses, response.id, len(response.body), may_exceed=True, **columns)
    add_to_conversation(tx, turn, response)


def add_to_conversation(tx: Transaction, turn: ResponseInput, response: StoredResponse) -> None:
    tx.lock()
    if turn.conversation and tx.get(tables.conversations, turn.conversation):
        conversations.extend(tx, turn.conversation, turn.input + response.output, may_exceed=True)


def get(tx: Transaction, name: str) -> StoredResponse:
    row = get_row(tx, name)
    return StoredResponse(name, row.status, row.body, items.read(tx, row.last_item, after=row.last_input))


def get_row(tx: Transaction, name: str) -> Row[Any]:
    if (row := tx.get(responses, name)) is None:
        raise errors.not_found("response", name)
    return row


def read_input(tx: Transaction, name: str, paging: Paging) -> ItemPage:
    return items.read_page(tx, get_row(tx, name).last_input, paging)


def delete(tx: Transaction, name: str) -> None:
    tx.lock()
    _remove(tx, name, get_row(tx, name).last_item)


def delete_expired(tx: Transaction, limit: int) -> int:
    is_expired = (responses.c.tenant == tx.tenant) & (responses.c.expires_at <= tx.now)
    rows = tx.execute(select(responses.c.id, responses.c.last_item).where(is_expired).limit(limit)).all()
    for row in rows:
        _remove(tx, *row)
    return len(rows)


def _remove(tx: Transaction, name: str, last_item: str | None) -> None:
    tasks.end(tx, name)
    tx.delete(responses, responses.c.id == name)
    items.prune(tx, last_item)
