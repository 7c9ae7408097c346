"""Background responses: each one's request, and the log of its events, from which it can always go on."""

from typing import Any, NamedTuple

from sqlalchemy import func, select

from stopline.app.store import errors
from stopline.app.store.sql import items, responses, tables, tasks
from stopline.app.store.sql.items import StoredItem
from stopline.app.store.sql.responses import UNFINISHED, ResponseInput, StoredResponse
from stopline.app.store.sql.tables import response_events as log
from stopline.app.store.sql.tasks import Task
from stopline.app.store.sql.transaction import Transaction, is_storable
from stopline.deployments.messages.errors import RequestError, ServingError

KIND = "response"
_ENTRIES_AT_ONCE = 256
_WAIT_FOR_MODEL_S = 600.0


class LogEntry(NamedTuple):
    last_number: int  # the `sequence_number` of the last of its events
    events: bytes  # as they are sent
    delta: bytes | None = None  # what they were made from


class ResumePoint(NamedTuple):
    request: bytes
    body: bytes
    history: list[StoredItem]
    deltas: list[bytes]
    last_number: int
    model: str


def begin(
    tx: Transaction,
    turn: ResponseInput,
    queued: StoredResponse,
    request: bytes,
    first: LogEntry,
    model: str,
    limit: int,
) -> Task:
    tx.lock()
    own = (tables.tasks.c.tenant == tx.tenant) & (tables.tasks.c.kind == KIND)
    if tx.execute(select(func.count()).where(own)).scalar_one() >= limit:
        message = f"this key has {limit} background responses unfinished (max_open_requests)"
        raise ServingError("overloaded", message, code="rate_limit_exceeded")
    last = items.add(tx, turn.inherited + turn.input)
    columns: dict[str, Any] = {
        "status": queued.status,
        "body": queued.body,
        "last_input": last,
        "last_item": last,
    }
    tx.insert(tables.responses, queued.id, len(queued.body) + len(request), request=request, **columns)
    _append(tx, queued.id, first)
    return tasks.add(tx, queued.id, KIND, model, tx.now + _WAIT_FOR_MODEL_S)


def load(tx: Transaction, task: Task) -> ResumePoint:
    tasks.hold(tx, task)
    row = responses.get_row(tx, task.id)
    query = select(log.c.last_number, log.c.delta).where(log.c.response_id == task.id)
    entries = tx.execute(query.order_by(log.c.last_number)).all()
    deltas = [each.delta for each in entries if each.delta]
    history, model = items.read(tx, row.last_input), tasks.get_model(tx, task)
    return ResumePoint(row.request, row.body, history, deltas, entries[-1].last_number, model)


def advance(tx: Transaction, task: Task, entry: LogEntry) -> None:
    tasks.hold(tx, task)
    _append(tx, task.id, entry, status="in_progress")


def finish(
    tx: Transaction, task: Task, entry: LogEntry, response: StoredResponse, turn: ResponseInput | None
) -> None:
    """`turn` is for one that joins its conversation."""
    tasks.hold(tx, task)
    row = responses.get_row(tx, task.id)
    last_item = items.add(tx, response.output, after=row.last_input)
    columns: dict[str, Any] = {"status": response.status, "body": response.body, "last_item": last_item}
    _append(tx, task.id, entry, len(response.body) - len(row.body), **columns)
    _close(tx, task.id, row.request)
    if turn:
        responses.add_to_conversation(tx, turn, response)


def cancel(tx: Transaction, name: str) -> StoredResponse:
    """One that has ended stays as it is."""
    tx.lock()
    row = responses.get_row(tx, name)
    _check_is_background(tx, name, "cancelled")
    if row.status in UNFINISHED:
        tx.update(tables.responses, name, status="cancelled")
        _close(tx, name, row.request)
    return responses.get(tx, name)


def read_log(tx: Transaction, name: str, after: int) -> tuple[list[LogEntry], bool]:
    """The next entries that have events past `after`, and whether none will follow them."""
    rows = tables.responses
    query = select(rows.c.status).where(tx.visible(rows), rows.c.id == name)
    # The status is read first, since under PostgreSQL the last entry may be written between the two.
    if not is_storable(name) or (status := tx.execute(query).scalar()) is None:
        raise errors.not_found("response", name)
    later = select(log.c.last_number, log.c.events).where(
        log.c.response_id == name, log.c.last_number > after
    )
    entries = [
        LogEntry(*row) for row in tx.execute(later.order_by(log.c.last_number).limit(_ENTRIES_AT_ONCE))
    ]
    is_last = status not in UNFINISHED and len(entries) < _ENTRIES_AT_ONCE
    if is_last and not entries:
        _check_is_background(tx, name, "streamed again")
    return entries, is_last


def _check_is_background(tx: Transaction, name: str, action: str) -> None:
    if not tx.execute(select(log.c.last_number).where(log.c.response_id == name).limit(1)).first():
        raise RequestError(f"only a response that was made with background: true can be {action}")


def _append(tx: Transaction, name: str, entry: LogEntry, more_bytes: int = 0, **columns: object) -> None:
    tx.execute(log.insert(), entry._asdict() | {"response_id": name})
    tx.update(tables.responses, name, len(entry.events) + more_bytes, **columns)


def _close(tx: Transaction, name: str, request: bytes) -> None:
    """Drops what only a replica that goes on would need."""
    tasks.end(tx, name)
    tx.execute(log.update().where(log.c.response_id == name).values(delta=None))
    tx.update(tables.responses, name, -len(request), request=None)
