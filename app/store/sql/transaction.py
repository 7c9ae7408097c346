"""One transaction for one tenant, and the rules that hold for all that a tenant has."""

import time
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Table, and_, func, select
from sqlalchemy.dialects import postgresql, sqlite

from stopline.app.store import errors
from stopline.app.store.config import StoreConfig
from stopline.app.store.sql.tables import usage

ROW_BYTES = 256  # charged for a row's keys and index entries, so that empty rows are not free


class Transaction:
    """Any exception undoes all of it. The tables that its methods take have the columns of `owned()`."""

    def __init__(self, connection: Connection, tenant: str, config: StoreConfig) -> None:
        self.execute = connection.execute
        self.tenant = tenant
        self.now = time.time()
        self.expires_at = self.now + config.store_ttl_s  # of what is made now
        self.has_deleted = False
        self._dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
        self._quota = int(config.store_quota)
        self._used: int | None = None

    def visible(self, table: Table) -> ColumnElement[bool]:
        """The tenant's own rows that have not expired, whether or not they have been swept."""
        return and_(table.c.tenant == self.tenant, table.c.expires_at > self.now)

    def get(self, table: Table, row_id: str) -> Row[Any] | None:
        if not is_storable(row_id):
            return None
        return self.execute(select(table).where(self.visible(table), table.c.id == row_id)).first()

    def insert(
        self, table: Table, row_id: str, num_bytes: int, *, may_exceed: bool = False, **columns: Any
    ) -> None:
        self.charge(num_bytes + ROW_BYTES, may_exceed=may_exceed)
        row = {"id": row_id, "tenant": self.tenant, "created_at": self.now, "expires_at": self.expires_at}
        self.execute(table.insert(), row | {"num_bytes": num_bytes + ROW_BYTES} | columns)

    def update(self, table: Table, row_id: str, more_bytes: int = 0, **columns: Any) -> None:
        """Never refused for the quota: what has been admitted may finish. See `check_room`."""
        self.charge(more_bytes, may_exceed=True)
        row = table.update().where(table.c.tenant == self.tenant, table.c.id == row_id)
        if not self.execute(row.values(num_bytes=table.c.num_bytes + more_bytes, **columns)).rowcount:
            self.charge(-more_bytes, may_exceed=True)

    def delete(self, table: Table, *conditions: ColumnElement[bool]) -> int:
        """Returns how many of the tenant's rows went, expired ones included."""
        self.lock()
        chosen = and_(table.c.tenant == self.tenant, *conditions)
        self.charge(-int(self.execute(select(func.sum(table.c.num_bytes)).where(chosen)).scalar() or 0))
        return self.execute(table.delete().where(chosen)).rowcount

    def lock(self) -> int:
        """Waits for the tenant's other writers, and returns the bytes that it uses.

        Every method that writes calls it. Call it first yourself if what you write depends on what you read.
        """
        if self._used is None:
            query = select(usage.c.num_bytes).where(usage.c.tenant == self.tenant).with_for_update()
            if (used := self.execute(query).scalar()) is None:
                first = self._dialect.insert(usage).values(tenant=self.tenant, num_bytes=0)
                self.execute(first.on_conflict_do_nothing())
                used = self.execute(query).scalar_one()
            self._used = used
        return self._used

    def check_room(self, num_bytes: int) -> None:
        if self.lock() + num_bytes > self._quota:
            raise errors.over_quota(self._quota)

    def charge(self, num_bytes: int, *, may_exceed: bool = False) -> None:
        if num_bytes > 0 and not may_exceed:
            self.check_room(num_bytes)
        self._used = self.lock() + num_bytes
        self.has_deleted |= num_bytes < 0
        if num_bytes:
            self.execute(usage.update().where(usage.c.tenant == self.tenant).values(num_bytes=self._used))


def is_storable(name: str) -> bool:
    """Whether a client's string may go into a `Text` column or an index. Anything else is kept as bytes."""
    return len(name) <= 256 and name.isprintable()
