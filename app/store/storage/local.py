"""The storage as this process reaches it by itself, and what each of its failures means to a client."""

import asyncio
import errno
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Protocol

from sqlalchemy import exc

from stopline.app.store import errors
from stopline.app.store.config import StoreConfig
from stopline.app.store.sql.transaction import Transaction
from stopline.app.store.storage.contents import Contents, open_contents
from stopline.app.store.storage.database import Database
from stopline.app.store.waiting import within
from stopline.deployments.messages.errors import ServingError, one_line

logger = logging.getLogger("ray.serve")

TRANSACTION_WAIT_S, CONTENTS_WAIT_S = 15.0, 120.0
_NUM_THREADS = 4
_OUR_FAULTS = (exc.IntegrityError, exc.DataError)


class Storage(Protocol):
    """Every method raises `ServingError`. A write that raised may yet have happened."""

    async def transact(self, tenant: str, work: Callable[[Transaction], Any]) -> Any: ...

    async def use_contents(self, work: Callable[[Contents], Any]) -> Any: ...

    async def is_unused(self) -> bool:
        """Whether there is no database yet. Asking makes none."""


class LocalStorage:
    """It has threads of its own, so that a disk or a database that hangs holds up nothing else."""

    def __init__(self, config: StoreConfig) -> None:
        self._config = config
        self._database = Database(config)
        self._database_threads = ThreadPoolExecutor(1 if config.is_sqlite else _NUM_THREADS, "database")
        self._contents_threads = ThreadPoolExecutor(_NUM_THREADS, "contents")
        self._last_cause = ""

    async def transact(self, tenant: str, work: Callable[[Transaction], Any]) -> Any:
        return await self._use_database(lambda: self._database.transact(tenant, work))

    async def is_unused(self) -> bool:
        return await self._use_database(lambda: self._database.is_unused)

    async def use_contents(self, work: Callable[[Contents], Any]) -> Any:
        try:
            return await _run(self._contents_threads, lambda: work(self._contents), CONTENTS_WAIT_S)
        except Exception as error:  # each object store's library has errors of its own
            raise self._explain(error, "its files") from None

    def close(self) -> None:
        self._contents_threads.shutdown()
        self._database_threads.shutdown()
        self._database.close()

    @cached_property
    def _contents(self) -> Contents:
        return open_contents(self._config)

    async def _use_database(self, work: Callable[[], Any]) -> Any:
        try:
            return await _run(self._database_threads, work, TRANSACTION_WAIT_S)
        except _OUR_FAULTS:
            raise
        except (exc.DBAPIError, OSError, asyncio.TimeoutError) as error:
            raise self._explain(getattr(error, "orig", error), "its database") from None

    def _explain(self, error: Exception, what: str) -> ServingError:
        if (cause := one_line(error)) != self._last_cause:
            logger.error("The store cannot use %s: %s", what, cause)
            self._last_cause = cause
        if isinstance(error, asyncio.TimeoutError):
            return errors.unavailable(f"{what} did not answer in time")
        is_full = (
            getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            or getattr(error, "sqlstate", None) == "53100"
            or "disk is full" in cause  # SQLite's errors have no code before Python 3.11
        )
        return errors.unavailable("its disk is full" if is_full else f"{what} failed; the log says how")


async def _run(threads: ThreadPoolExecutor, work: Callable[[], Any], timeout_s: float) -> Any:
    return await within(timeout_s, asyncio.get_running_loop().run_in_executor(threads, work))
