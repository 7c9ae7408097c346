"""Background work, and the lease by which one replica at a time does it."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, select, tuple_

from stopline.app.store import errors
from stopline.app.store.sql.tables import tasks
from stopline.app.store.sql.transaction import Transaction

LEASE_S = 6.0


class Task(NamedTuple):
    """One replica's lease on a task. Each new lease raises `attempt`, which fences off the earlier ones."""

    id: str
    tenant: str
    kind: str
    attempt: int


def add(tx: Transaction, task_id: str, kind: str, model: str, deadline: float) -> Task:
    """Leased to the caller, which hands it to `Worker.start`.

    Until `deadline` only a server that has `model` takes it over. Then any does, if only to end it.
    """
    task = Task(task_id, tx.tenant, kind, attempt=1)
    times = {"leased_until": tx.now + LEASE_S, "expires_at": deadline}
    tx.execute(tasks.insert(), task._asdict() | times | {"model": model})
    return task


def hold(tx: Transaction, task: Task) -> None:
    """Begins each transaction of a task. It raises if the task has ended, or another replica has it."""
    tx.lock()
    if not renew(tx, [task]):
        raise errors.lease_lost()


def assign(tx: Transaction, task: Task, model: str) -> None:
    """For one whose model is known only once it has begun."""
    tx.execute(tasks.update().where(_are([task])).values(model=model))


def get_model(tx: Transaction, task: Task) -> str:
    return tx.execute(select(tasks.c.model).where(_are([task]))).scalar_one()


def expire(tx: Transaction, task_id: str) -> None:
    """Brings its deadline forward to now."""
    tx.execute(tasks.update().where(tasks.c.id == task_id).values(expires_at=tx.now))


def end(tx: Transaction, *task_ids: str) -> None:
    """By its holder, or by anyone who cancels it: the holder then stops."""
    tx.lock()
    tx.execute(tasks.delete().where(tasks.c.id.in_(task_ids), tasks.c.tenant == tx.tenant))


def renew(tx: Transaction, held: Collection[Task], for_s: float = LEASE_S) -> set[str]:
    """For any tenants. Returns the ids of those that are still held."""
    tx.execute(tasks.update().where(_are(held)).values(leased_until=tx.now + for_s))
    return set(tx.execute(select(tasks.c.id).where(_are(held))).scalars())


def acquire(tx: Transaction, kinds: Collection[str], models: Collection[str], limit: int) -> list[Task]:
    """Takes over any tenants' tasks whose leases have run out."""
    orphans = (
        select(tasks.c.id, tasks.c.tenant, tasks.c.kind, tasks.c.attempt + 1)
        .where(tasks.c.leased_until <= tx.now, tasks.c.kind.in_(kinds))
        .where(tasks.c.model.in_(["", *models]) | (tasks.c.expires_at <= tx.now))
        .order_by(tasks.c.leased_until)
        .limit(limit)
        .with_for_update(skip_locked=True)
    )
    acquired = [Task(*row) for row in tx.execute(orphans)]
    if acquired:
        chosen = tasks.update().where(tasks.c.id.in_([task.id for task in acquired]))
        tx.execute(chosen.values(attempt=tasks.c.attempt + 1, leased_until=tx.now + LEASE_S))
    return acquired


def _are(held: Collection[Task]) -> ColumnElement[bool]:
    leases = tuple_(tasks.c.id, tasks.c.attempt).in_([(task.id, task.attempt) for task in held])
    return tasks.c.id.in_([task.id for task in held]) & leases  # SQLite uses no index for the pairs
