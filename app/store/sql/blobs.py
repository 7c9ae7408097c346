"""The record of each file's contents. It is made before them and goes after, so no crash leaves any."""

from sqlalchemy import select

from stopline.app.store.sql.tables import blobs
from stopline.app.store.sql.transaction import Transaction

_UNFINISHED_S = 3600.0


def reserve(tx: Transaction, blob_id: str, num_bytes: int, may_exceed: bool) -> None:
    """For a part that is about to be written. A blob that nobody goes on to `keep` soon expires."""
    if not may_exceed:
        tx.check_room(num_bytes)
    tx.lock()
    soon = tx.now + _UNFINISHED_S
    if (expires_at := tx.execute(select(blobs.c.expires_at).where(blobs.c.id == blob_id)).scalar()) is None:
        row = {"id": blob_id, "tenant": tx.tenant, "created_at": tx.now, "expires_at": soon, "num_bytes": 0}
        tx.execute(blobs.insert(), row)
    tx.update(blobs, blob_id, num_bytes, expires_at=max(expires_at or 0, soon))


def keep(tx: Transaction, blob_id: str, until: float) -> None:
    tx.update(blobs, blob_id, expires_at=until)


def discard(tx: Transaction, blob_id: str) -> None:
    """The next sweep erases it, or `Store.erase` at once."""
    keep(tx, blob_id, until=0)


def list_expired(tx: Transaction) -> list[str]:
    query = select(blobs.c.id).where(blobs.c.tenant == tx.tenant, blobs.c.expires_at <= tx.now)
    return list(tx.execute(query).scalars())


def forget(tx: Transaction, blob_id: str) -> None:
    tx.delete(blobs, blobs.c.id == blob_id)
