"""The histories of responses, as a tree in which those that begin alike share that beginning.

An item's key is a digest of it and all before it. So a chat takes space in proportion to its length, whether
its client names the previous response or sends everything again. An item stays while any response needs it.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from sqlalchemy import CTE, exists, func, literal, select

from stopline.app.store import errors
from stopline.app.store.sql.tables import items, responses
from stopline.app.store.sql.transaction import ROW_BYTES, Transaction

_KEYS_AT_ONCE = 1000  # a statement can have only so many parameters


class StoredItem(NamedTuple):
    id: str
    body: bytes  # JSON


class Paging(NamedTuple):
    limit: int
    order: Literal["asc", "desc"]
    after: str | None


class ItemPage(NamedTuple):
    items: list[StoredItem]
    has_more: bool


def add(tx: Transaction, history: Sequence[StoredItem], after: str | None = None) -> str | None:
    """Returns the last one's key, which a response must then name. The quota is not its to check."""
    tx.lock()
    keys = [after]
    for item in history:
        head = repr((tx.tenant, keys[-1], item.id)).encode()
        keys.append(hashlib.blake2b(head + item.body, digest_size=16).hexdigest())

    def is_new(key: str | None) -> bool:
        return not tx.execute(select(items.c.key).where(items.c.key == key)).first()

    first_new = bisect_left(keys, True, lo=1, key=is_new)
    sizes, rows = 0, []
    for place in range(first_new, len(keys)):
        item = history[place - 1]
        sizes += (size := len(item.body) + ROW_BYTES)
        links = {"key": keys[place], "parent": keys[place - 1], "tenant": tx.tenant}
        rows.append(item._asdict() | links | {"created_at": tx.now, "num_bytes": size})
    if rows:
        tx.execute(items.insert(), rows)
        tx.charge(sizes, may_exceed=True)
    return keys[-1]


def read(tx: Transaction, last: str | None, after: str | None = None, limit: int = 0) -> list[StoredItem]:
    """The history that ends at `last`, oldest first. It raises if that has more than `limit` bytes."""
    chain = _chain(last, after)
    if limit and (tx.execute(select(func.sum(chain.c.num_bytes))).scalar() or 0) > limit:
        raise errors.history_too_large(limit)
    query = select(items.c.id, items.c.body).join(chain, chain.c.key == items.c.key)
    return [StoredItem(*row) for row in tx.execute(query.order_by(chain.c.depth.desc()))]


def read_page(tx: Transaction, last: str | None, paging: Paging) -> ItemPage:
    chain = _chain(last)
    order = chain.c.depth.desc() if paging.order == "asc" else chain.c.depth
    rows = tx.execute(select(chain.c.id, chain.c.key).order_by(order)).all()
    if paging.after is not None:
        places = {row.id: place for place, row in enumerate(rows)}  # a client may have sent an id twice
        if paging.after not in places:
            raise errors.unknown_cursor()
        rows = rows[places[paging.after] + 1 :]
    page = rows[: paging.limit]
    query = select(items.c.key, items.c.body).where(items.c.key.in_([row.key for row in page]))
    bodies = {row.key: row.body for row in tx.execute(query)}
    return ItemPage([StoredItem(row.id, bodies[row.key]) for row in page], len(rows) > len(page))


def find(tx: Transaction, ids: Collection[str]) -> Iterator[StoredItem]:
    """Of several with one id, the newest."""
    for some in in_groups(list(ids)):
        query = select(items.c.id, items.c.key).where(items.c.tenant == tx.tenant, items.c.id.in_(some))
        newest = {row.id: row.key for row in tx.execute(query.order_by(items.c.created_at))}
        chosen = select(items.c.id, items.c.body).where(items.c.key.in_(newest.values()))
        yield from (StoredItem(*row) for row in tx.execute(chosen))


def prune(tx: Transaction, last: str | None) -> None:
    """Deletes the end of a history that has lost its response, back to the first item that another needs."""
    tx.lock()
    chain, children = _chain(last), items.alias()
    num_children = select(func.count()).where(children.c.parent == chain.c.key).scalar_subquery()
    is_named = exists().where(responses.c.last_item == chain.c.key)
    query = select(chain, num_children.label("num_children"), is_named.label("is_named"))
    rows = tx.execute(query.order_by(chain.c.depth)).all()
    unused = list(takewhile(lambda row: not row.is_named and row.num_children <= min(row.depth, 1), rows))
    for some in in_groups([row.key for row in unused]):
        tx.execute(items.delete().where(items.c.key.in_(some)))
    tx.charge(-sum(row.num_bytes for row in unused))


def in_groups(keys: list[str]) -> Iterator[list[str]]:
    return (keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE))


def _chain(last: str | None, after: str | None = None) -> CTE:
    """From `last`, at depth 0, back to the start or to just after `after`."""
    columns = items.c.key, items.c.parent, items.c.id, items.c.num_bytes
    is_within = items.c.key != (after or "")
    chain = (
        select(*columns, literal(0).label("depth")).where(items.c.key == last, is_within).cte(recursive=True)
    )
    return chain.union_all(
        select(*columns, chain.c.depth + 1).where(items.c.key == chain.c.parent, is_within)
    )
