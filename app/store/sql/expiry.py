"""Deletes what has expired. No request could see it any longer; this gives back its space."""

from sqlalchemy import select, union

from stopline.app.store.sql import responses, tables, tasks
from stopline.app.store.sql.transaction import Transaction

_ROWS_AT_ONCE = 100  # of each table, since the tenant's requests wait meanwhile

_PLAIN_TABLES = [tables.files, tables.batches, tables.conversations]  # their rows need only be deleted


def list_tenants(tx: Transaction) -> list[str]:
    """Those that have anything to sweep."""
    expiring = [table for table in tables.metadata.tables.values() if "expires_at" in table.c]
    queries = (select(table.c.tenant).where(table.c.expires_at <= tx.now) for table in expiring)
    return list(tx.execute(union(*queries)).scalars())


def sweep(tx: Transaction) -> bool:
    """Returns whether there may be more. Blobs are not its to delete."""
    tx.lock()
    num_rows = responses.delete_expired(tx, _ROWS_AT_ONCE)
    for table in _PLAIN_TABLES:
        expired = select(table.c.id).where(table.c.tenant == tx.tenant, table.c.expires_at <= tx.now)
        ids = tx.execute(expired.limit(_ROWS_AT_ONCE)).scalars().all()
        num_rows += tx.delete(table, table.c.id.in_(ids))
        tasks.end(tx, *ids)
    return num_rows > 0
