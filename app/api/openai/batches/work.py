"""Sees a batch from whatever the store has of it to its end."""

import asyncio
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, aclosing, closing, suppress
from typing import IO, Any, NamedTuple

from starlette.types import ASGIApp

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.keys import Keys, act_for
from stopline.app.api.openai.batches.recorder import ResultWriter
from stopline.app.api.openai.batches.target import LocalTarget, OwnerGoneError
from stopline.app.api.registry import ModelRegistry, name_origin
from stopline.app.batch.index import BatchFileError, LineIndex
from stopline.app.batch.lines import Fault
from stopline.app.batch.results import refuse_line
from stopline.app.batch.runner import LineRunner, choose_max_open
from stopline.app.store.client import Store
from stopline.app.store.errors import QUOTA_EXCEEDED
from stopline.app.store.sql import batches
from stopline.app.store.sql.batches import BatchProgress, Ending, StoredBatch
from stopline.app.store.sql.tasks import Task
from stopline.deployments.messages.errors import ServingError

MAX_LINES = 50_000
MAX_RUNNING = 2  # of one tenant's on one replica, each with a scratch copy of its input
_MAX_PROBLEMS = 10


class _Stop(NamedTuple):
    """Why a batch ends before its last line."""

    ending: Ending
    fault: Fault


_CANCELLED = _Stop("cancelled", Fault("batch_cancelled", "the batch was cancelled before this line ran"))
_EXPIRED = _Stop("expired", Fault("batch_expired", "the completion window ended before this line ran"))
_OWNER_GONE = _Stop("failed", Fault("invalid_api_key", "the batch's API key was removed"))


class BatchWork:
    """`app` serves the lines' routes."""

    def __init__(self, app: ASGIApp, models: ModelRegistry, keys: Keys, store: Store) -> None:
        self._app = app
        self._models = models
        self._keys = keys
        self._store = store
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(MAX_RUNNING))

    async def __call__(self, task: Task) -> None:
        async with self._turns[task.tenant]:
            batch, checkpoint = await self._store.run(task.tenant, batches.load, task)
            with ExitStack() as stack:
                file = stack.enter_context(tempfile.TemporaryFile())
                max_line_bytes = int(self._models.settings.max_body_size)
                index = stack.enter_context(closing(LineIndex(file, [batch.endpoint], max_line_bytes)))
                await self._copy(batch, checkpoint, file)
                if problems := await self._begin(task, batch, index):
                    await self._store.run(task.tenant, batches.end, task, "failed", problems)
                else:
                    await self._see_through(task, batch, checkpoint, index)

    async def _copy(self, batch: StoredBatch, checkpoint: BatchProgress, file: IO[bytes]) -> None:
        """Lines are read in another order than the file's, which an object store would do slowly."""
        for number in checkpoint.input.numbers:
            await asyncio.to_thread(file.write, await self._store.read(batch.input_file_id, number))

    async def _begin(self, task: Task, batch: StoredBatch, index: LineIndex) -> list[dict[str, Any]]:
        """Returns why it cannot."""
        try:
            await asyncio.to_thread(index.scan, MAX_LINES)
        except BatchFileError as error:
            return [_problem(Fault("invalid_file", f"the file {error}"))]
        if batch.status != "validating":
            return []
        if index.num_faulty == index.num_lines:
            return [_problem(fault, number) for number, fault in index.faults(_MAX_PROBLEMS)]
        served_as = self._find_origin(task, index.model)
        try:
            await self._store.run(task.tenant, batches.begin, task, index.num_lines, index.model, served_as)
        except ServingError as error:
            return [_problem(_read_quota_error(error))]
        return []

    def _find_origin(self, task: Task, model: str | None) -> str | None:
        with suppress(HttpError):
            act_for(self._keys, task.tenant)
            return name_origin(self._models.find(model))
        return None

    async def _see_through(
        self, task: Task, batch: StoredBatch, checkpoint: BatchProgress, index: LineIndex
    ) -> None:
        recorder = ResultWriter(self._store, task, checkpoint, index.num_lines)
        await asyncio.to_thread(index.skip, recorder.list_done())
        stop = await self._find_stop(task, batch) or await self._run_lines(task, batch, index, recorder)
        await recorder.commit()
        if stop:
            await asyncio.to_thread(index.skip, recorder.list_done())
            while lines := await asyncio.to_thread(index.take):
                for line in lines:
                    recorder.add(refuse_line(line, line.fault or stop.fault))
                if recorder.is_due:
                    await recorder.commit()
            await recorder.commit()
        ending = stop.ending if stop else "completed"
        problems = [_problem(stop.fault)] if stop and ending == "failed" else []
        await self._store.run(task.tenant, batches.end, task, ending, problems)

    async def _run_lines(
        self, task: Task, batch: StoredBatch, index: LineIndex, recorder: ResultWriter
    ) -> _Stop | None:
        max_open = choose_max_open(each.settings for each in self._models.services)
        runner = LineRunner(index, LocalTarget(self._app, self._models, task.tenant), max_open)
        try:
            async with aclosing(runner.run()) as results:
                async for result in results:
                    if result:
                        recorder.add(result)
                    if recorder.is_due:
                        await recorder.commit()
                    if result is None and (stop := await self._find_stop(task, batch)):
                        return stop
        except OwnerGoneError:
            return _OWNER_GONE
        return None

    async def _find_stop(self, task: Task, batch: StoredBatch) -> _Stop | None:
        try:
            if await self._store.run(task.tenant, batches.is_cancelled, task):
                return _CANCELLED
        except ServingError as error:
            return _Stop("failed", _read_quota_error(error))
        return _EXPIRED if time.time() >= batch.deadline else None


def _read_quota_error(error: ServingError) -> Fault:
    """Raises any other, which puts the batch off until the store is back."""
    if error.failure.code != QUOTA_EXCEEDED:
        raise error
    return Fault(QUOTA_EXCEEDED, error.failure.message)


def _problem(fault: Fault, number: int | None = None) -> dict[str, Any]:
    return {"code": fault.code, "message": fault.message, "line": number, "param": None}
