"""The store, as the APIs call it."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, Concatenate, ParamSpec, TypeVar

from stopline.app.store import errors
from stopline.app.store.config import StoreConfig
from stopline.app.store.sql import blobs, expiry
from stopline.app.store.sql.transaction import Transaction
from stopline.app.store.storage.local import LocalStorage, Storage

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

NO_TENANT = ""  # for the transactions that concern all of them


class Store:
    """Every method raises `ServingError`, as `errors` lists them. A write that raised may yet have happened.

    What is on a disk is reached through `head`, if given. PostgreSQL and object stores are reached directly.
    """

    def __init__(self, config: StoreConfig, head: Storage | None = None) -> None:
        self.config = config
        self.is_on = config.has_store
        self._is_used = False
        self._local = LocalStorage(config)
        self._database = head if head and config.is_sqlite else self._local
        self._contents = head if head and config.files_folder else self._local

    async def run(
        self,
        tenant: str,
        work: Callable[Concatenate[Transaction, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """One transaction, perhaps in another process: `work` is a module's function, on plain data."""
        if not self.is_on:
            raise errors.turned_off()
        return await self._database.transact(tenant, partial(_apply, work, args, kwargs))

    async def write(
        self, tenant: str, blob_id: str, part: int, data: bytes, *, may_exceed: bool = False
    ) -> None:
        """Charges it to the tenant. The server chooses `blob_id`, and calls `blobs.keep` once it is whole."""
        await self.run(tenant, blobs.reserve, blob_id, len(data), may_exceed)
        await self._contents.use_contents(methodcaller("write", blob_id, part, data))

    async def read(self, blob_id: str, part: int, start: int = 0, end: int | None = None) -> bytes:
        """`blob_id` must come from a row that the caller may see."""
        return await self._contents.use_contents(methodcaller("read", blob_id, part, start, end))

    async def erase(self, tenant: str, blob_id: str) -> None:
        await self._contents.use_contents(methodcaller("erase", blob_id))
        await self.run(tenant, blobs.forget, blob_id)

    async def sweep(self) -> None:
        tenants = await self.run(NO_TENANT, expiry.list_tenants)
        for tenant in tenants:
            while await self.run(tenant, expiry.sweep):
                pass
        for tenant in tenants:  # last, so that a lost object store keeps no row alive
            for blob_id in await self.run(tenant, blobs.list_expired):
                await self.erase(tenant, blob_id)

    async def is_unused(self) -> bool:
        self._is_used = self._is_used or (self.is_on and not await self._database.is_unused())
        return not self._is_used

    def close(self) -> None:
        self._local.close()


def _apply(work: Callable[..., Result], args: Any, kwargs: Any, tx: Transaction) -> Result:
    return work(tx, *args, **kwargs)
