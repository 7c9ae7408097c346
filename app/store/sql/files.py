"""Files. Each one's contents are the blob with its id."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import Row, Select, Table, func, select

from stopline.app.store.sql import blobs
from stopline.app.store.sql.tables import batches, files
from stopline.app.store.sql.transaction import Transaction, is_storable


class Parts(Struct):
    """Those of a blob that count, in order. A writer that was killed may have left others."""

    numbers: list[int] = []
    num_bytes: int = 0

    def plus(self, number: int, num_bytes: int) -> "Parts":
        return Parts([*self.numbers, number], self.num_bytes + num_bytes)


class StoredFile(Struct):
    id: str
    filename: str
    purpose: str
    parts: Parts
    created_at: float = 0
    expires_at: float = 0


def check_room(tx: Transaction) -> None:
    """So that an upload is refused before it is sent."""
    tx.check_room(1)


def add(tx: Transaction, file: StoredFile, lifetime_s: float | None, may_exceed: bool = False) -> StoredFile:
    file.created_at = tx.now
    file.expires_at = min(tx.expires_at, tx.now + lifetime_s) if lifetime_s else tx.expires_at
    body = msgspec.json.encode(file)
    columns = {"purpose": file.purpose, "body": body, "expires_at": file.expires_at}
    tx.insert(files, file.id, len(body), may_exceed=may_exceed, **columns)
    blobs.keep(tx, file.id, file.expires_at)
    return file


def get(tx: Transaction, file_id: str) -> StoredFile | None:
    row = tx.get(files, file_id)
    return _read(row) if row else None


def list_page(
    tx: Transaction, purpose: str | None, after: str, limit: int, is_ascending: bool
) -> list[StoredFile]:
    query = select_page(tx, files, after, limit, is_ascending)
    if purpose is not None:
        query = query.where(files.c.purpose == (purpose if is_storable(purpose) else ""))
    return [_read(row) for row in tx.execute(query)]


def delete(tx: Transaction, file_id: str) -> bool | None:
    """Returns whether its contents may be erased now, or None if there is no such file."""
    tx.lock()
    if tx.get(files, file_id) is None:
        return None
    tx.delete(files, files.c.id == file_id)
    return not keep_while_needed(tx, file_id)


def keep_while_needed(tx: Transaction, file_id: str) -> bool:
    """Contents stay for their file, and for each batch that has yet to end. Returns whether they do."""
    needs = (
        select(files.c.expires_at).where(tx.visible(files), files.c.id == file_id),
        select(func.max(batches.c.expires_at)).where(tx.visible(batches), batches.c.reads == file_id),
    )
    until = max(tx.execute(query).scalar() or 0 for query in needs)
    blobs.keep(tx, file_id, until)
    return bool(until)


def select_page(tx: Transaction, table: Table, after: str, limit: int, is_ascending: bool) -> Select[Any]:
    """Ids rise with time, so a page can follow one that has been deleted."""
    ids = table.c.id
    bounds: Sequence[Any] = [ids > after if is_ascending else ids < after] if after else []
    query = select(table.c.body).where(tx.visible(table), *bounds)
    return query.order_by(ids if is_ascending else ids.desc()).limit(limit)


def _read(row: Row[Any]) -> StoredFile:
    return msgspec.json.decode(row.body, type=StoredFile)
