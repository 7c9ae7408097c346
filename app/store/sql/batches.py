"""Batches. A line's result counts from the one transaction that lists its part and marks the line as done."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from sqlalchemy import func, select

from stopline.app.store import errors
from stopline.app.store.sql import blobs, files, tasks
from stopline.app.store.sql.files import Parts, StoredFile
from stopline.app.store.sql.tables import batches
from stopline.app.store.sql.tasks import Task
from stopline.app.store.sql.transaction import Transaction
from stopline.deployments.messages.errors import RequestError, ServingError

TASK_KIND = "batch"
MAX_UNFINISHED = 256  # of one tenant

Ending = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "cancelling"] | Ending


class StoredBatch(Struct, kw_only=True):
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    deadline: float
    output_lifetime_s: float | None
    status: Status = "validating"
    times: dict[str, float] = {}  # when it came to each status
    model: str | None = None
    num_lines: int = 0
    num_completed: int = 0
    num_failed: int = 0
    tokens: tuple[int, int, int, int] = (0, 0, 0, 0)
    problems: list[dict[str, Any]] = []
    file_ids: dict[str, str] = {}  # by the keys of `BatchProgress.results`, once it has ended

    def move_to(self, status: Status, now: float) -> None:
        self.status = status
        self.times.setdefault(status, now)


class BatchProgress(Struct):
    """All that another replica needs to go on."""

    input: Parts
    blob_ids: dict[str, str]  # for "output" and "error"
    results: dict[str, Parts] = field(default_factory=dict)
    done: bytearray = bytearray()  # a bit for each line


class Advance(Struct):
    """What a checkpoint adds to the last."""

    num_completed: int = 0
    num_failed: int = 0
    tokens: tuple[int, int, int, int] = (0, 0, 0, 0)


def add(
    tx: Transaction, batch: StoredBatch, blob_ids: dict[str, str], model: str
) -> tuple[StoredBatch, Task] | None:
    """None if there is no such input file."""
    tx.lock()
    if (file := files.get(tx, batch.input_file_id)) is None:
        return None
    if file.purpose != "batch":
        raise RequestError(f"file {file.id!r} has the purpose {file.purpose!r}, not 'batch'", "input_file_id")
    unfinished = select(func.count()).where(tx.visible(batches), batches.c.reads.is_not(None))
    if tx.execute(unfinished).scalar_one() >= MAX_UNFINISHED:
        raise ServingError("overloaded", f"this key has {MAX_UNFINISHED} unfinished batches, the most it may")
    batch.move_to("validating", tx.now)
    batch.deadline = min(batch.deadline, tx.expires_at)
    body, checkpoint = msgspec.json.encode(batch), msgspec.msgpack.encode(BatchProgress(file.parts, blob_ids))
    tx.insert(batches, batch.id, len(body), body=body, reads=file.id, checkpoint=checkpoint)
    files.keep_while_needed(tx, file.id)
    return batch, tasks.add(tx, batch.id, TASK_KIND, model, batch.deadline)


def get(tx: Transaction, batch_id: str) -> StoredBatch | None:
    row = tx.get(batches, batch_id)
    return msgspec.json.decode(row.body, type=StoredBatch) if row else None


def list_page(tx: Transaction, after: str, limit: int) -> list[StoredBatch]:
    rows = tx.execute(files.select_page(tx, batches, after, limit, is_ascending=False))
    return [msgspec.json.decode(row.body, type=StoredBatch) for row in rows]


def cancel(tx: Transaction, batch_id: str) -> StoredBatch | None:
    """One that has begun is left for its holder to end, which has a result to write for each line."""
    tx.lock()
    batch = get(tx, batch_id)
    if batch and batch.status in ("validating", "in_progress"):
        has_begun = batch.status == "in_progress"
        batch.move_to("cancelling", tx.now)
        if has_begun:
            _save(tx, batch)
            tasks.expire(tx, batch.id)
        else:
            _close(tx, batch, "cancelled")
    return batch


def load(tx: Transaction, task: Task) -> tuple[StoredBatch, BatchProgress]:
    batch = _hold(tx, task)
    checkpoint = tx.execute(select(batches.c.checkpoint).where(batches.c.id == task.id)).scalar_one()
    return batch, msgspec.msgpack.decode(checkpoint, type=BatchProgress)


def begin(tx: Transaction, task: Task, num_lines: int, model: str | None, served_as: str | None) -> None:
    """From now on, only a server that has the model `served_as` takes it over."""
    batch = _hold(tx, task)
    tx.check_room(0)
    batch.move_to("in_progress", tx.now)
    batch.num_lines, batch.model = num_lines, model
    _save(tx, batch)
    if served_as:
        tasks.assign(tx, task, served_as)


def record(tx: Transaction, task: Task, checkpoint: BatchProgress, advance: Advance) -> None:
    batch = _hold(tx, task)
    batch.num_completed += advance.num_completed
    batch.num_failed += advance.num_failed
    batch.tokens = tuple(map(sum, zip(batch.tokens, advance.tokens, strict=True)))  # type: ignore[assignment]
    _save(tx, batch, checkpoint=msgspec.msgpack.encode(checkpoint))
    for kind in checkpoint.results:
        blobs.keep(tx, checkpoint.blob_ids[kind], tx.expires_at)


def is_cancelled(tx: Transaction, task: Task) -> bool:
    """Raises instead if the tenant's share of the store is used up."""
    if _hold(tx, task).status == "cancelling":
        return True
    tx.check_room(0)
    return False


def end(tx: Transaction, task: Task, ending: Ending, problems: list[dict[str, Any]]) -> None:
    batch, checkpoint = load(tx, task)
    batch.problems = problems
    for kind, parts in checkpoint.results.items():
        file = StoredFile(checkpoint.blob_ids[kind], f"{batch.id}_{kind}.jsonl", "batch_output", parts)
        batch.file_ids[kind] = files.add(tx, file, batch.output_lifetime_s, may_exceed=True).id
    _close(tx, batch, "cancelled" if batch.status == "cancelling" else ending)


def _hold(tx: Transaction, task: Task) -> StoredBatch:
    tasks.hold(tx, task)
    if (batch := get(tx, task.id)) is None:
        raise errors.lease_lost()
    return batch


def _save(tx: Transaction, batch: StoredBatch, **columns: Any) -> None:
    tx.update(batches, batch.id, body=msgspec.json.encode(batch), **columns)


def _close(tx: Transaction, batch: StoredBatch, ending: Ending) -> None:
    batch.move_to(ending, tx.now)
    _save(tx, batch, reads=None, checkpoint=None)
    files.keep_while_needed(tx, batch.input_file_id)
    tasks.end(tx, batch.id)
