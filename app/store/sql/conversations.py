"""Conversations: lists of items that clients edit, and that responses read and add to."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import func, select

from stopline.app.store import errors
from stopline.app.store.sql.items import ItemPage, Paging, StoredItem, in_groups
from stopline.app.store.sql.tables import conversation_items as entries
from stopline.app.store.sql.tables import conversations
from stopline.app.store.sql.transaction import ROW_BYTES, Transaction, is_storable

_NUM_BYTES = func.sum(func.length(entries.c.body) + ROW_BYTES)


class StoredConversation(NamedTuple):
    id: str
    created_at: float
    metadata: bytes  # JSON


def create(tx: Transaction, name: str, metadata: bytes, first: Sequence[StoredItem]) -> StoredConversation:
    tx.insert(conversations, name, len(metadata), metadata=metadata)
    extend(tx, name, first)
    return get(tx, name)


def get(tx: Transaction, name: str) -> StoredConversation:
    """This and all below raise for a conversation that the tenant does not have."""
    if (row := tx.get(conversations, name)) is None:
        raise errors.not_found("conversation", name)
    return StoredConversation(row.id, row.created_at, row.metadata)


def update(tx: Transaction, name: str, metadata: bytes) -> StoredConversation:
    tx.lock()
    tx.update(conversations, name, len(metadata) - len(get(tx, name).metadata), metadata=metadata)
    return get(tx, name)


def delete(tx: Transaction, name: str) -> None:
    tx.delete(conversations, conversations.c.id == get(tx, name).id)


def extend(
    tx: Transaction, name: str, more: Sequence[StoredItem], may_exceed: bool = False
) -> list[StoredItem]:
    """Returns them as stored: an item whose id is taken gets another."""
    tx.lock()
    get(tx, name)
    num_bytes = sum(len(item.body) + ROW_BYTES for item in more)
    if not may_exceed:
        tx.check_room(num_bytes)
    own = entries.c.conversation_id == name
    taken: set[str] = set()
    for some in in_groups([item.id for item in more]):
        taken.update(tx.execute(select(entries.c.id).where(own, entries.c.id.in_(some))).scalars())
    added = []
    for item in more:
        added.append(item._replace(id=f"item_{uuid.uuid4().hex}") if item.id in taken else item)
        taken.add(item.id)
    if added:
        last = tx.execute(select(func.max(entries.c.position)).where(own)).scalar() or 0
        places = ({"conversation_id": name, "position": last + 1 + place} for place in range(len(added)))
        tx.execute(entries.insert(), [item._asdict() | row for item, row in zip(added, places, strict=True)])
    tx.update(conversations, name, num_bytes, expires_at=tx.expires_at)
    return added


def read(tx: Transaction, name: str, limit: int) -> list[StoredItem]:
    own = entries.c.conversation_id == get(tx, name).id
    if (tx.execute(select(_NUM_BYTES).where(own)).scalar() or 0) > limit:
        raise errors.history_too_large(limit)
    query = select(entries.c.id, entries.c.body).where(own).order_by(entries.c.position)
    return [StoredItem(*row) for row in tx.execute(query)]


def read_page(tx: Transaction, name: str, paging: Paging) -> ItemPage:
    own, position = entries.c.conversation_id == get(tx, name).id, entries.c.position
    query = select(entries.c.id, entries.c.body).where(own).limit(paging.limit + 1)
    if paging.after is not None:
        cursor = select(position).where(own, entries.c.id == paging.after)
        if not is_storable(paging.after) or (place := tx.execute(cursor).scalar()) is None:
            raise errors.unknown_cursor()
        query = query.where(position > place if paging.order == "asc" else position < place)
    rows = tx.execute(query.order_by(position if paging.order == "asc" else position.desc())).all()
    return ItemPage([StoredItem(*row) for row in rows[: paging.limit]], len(rows) > paging.limit)


def get_item(tx: Transaction, name: str, item_id: str) -> StoredItem:
    query = select(entries.c.body).where(
        entries.c.conversation_id == get(tx, name).id, entries.c.id == item_id
    )
    if not is_storable(item_id) or (body := tx.execute(query).scalar()) is None:
        raise errors.not_found("item", item_id)
    return StoredItem(item_id, body)


def delete_item(tx: Transaction, name: str, item_id: str) -> StoredConversation:
    tx.lock()
    tx.update(conversations, name, -len(get_item(tx, name, item_id).body) - ROW_BYTES)
    tx.execute(entries.delete().where(entries.c.conversation_id == name, entries.c.id == item_id))
    return get(tx, name)


def find_items(tx: Transaction, ids: Collection[str]) -> Iterator[StoredItem]:
    """In any of the tenant's conversations, oldest first."""
    query = select(entries.c.id, entries.c.body).join(conversations).where(tx.visible(conversations))
    for some in in_groups(list(ids)):
        rows = tx.execute(query.where(entries.c.id.in_(some)).order_by(conversations.c.created_at))
        yield from (StoredItem(*row) for row in rows)
