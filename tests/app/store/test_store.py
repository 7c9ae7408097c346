import asyncio
import contextlib
import os
import sqlite3
import stat
import time

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from stopline.app.api.http.keys import Keys
from stopline.app.graph.settings import Settings
from stopline.app.store.client import Store
from stopline.app.store.config import StoreConfig
from stopline.app.store.sql import blobs, tables, tasks
from stopline.app.store.sql.transaction import ROW_BYTES, Transaction
from stopline.app.store.worker import Worker
from stopline.deployments.messages.errors import ServingError, StartupError

TABLE = tables.conversations


def opened(settings, **more):
    return contextlib.closing(Store(StoreConfig(**settings, **more)))


def put(tx, name, num_bytes=0, **columns):
    tx.insert(TABLE, name, num_bytes, metadata=b"x" * num_bytes, **columns)


@contextlib.contextmanager
def refused(code, match=None):
    with pytest.raises(ServingError, match=match) as caught:
        yield
    assert caught.value.failure.code == code


async def test_the_revisions_make_the_tables_that_the_code_uses_though_replicas_start_together(
    store_settings,
):
    def differences(tx):
        return compare_metadata(MigrationContext.configure(tx.execute.__self__), tables.metadata)

    with opened(store_settings) as one, opened(store_settings) as other:
        assert await asyncio.gather(*(each.run("", differences) for each in (one, other, one))) == [[]] * 3


async def test_a_tenant_sees_its_own_rows_until_they_expire_and_is_held_to_its_quota(store_settings):
    with opened(store_settings, store_quota=4 * 1000 + 500) as store, opened(store_settings) as other:
        puts = (store.run("ann", put, f"c{n}", 1000 - ROW_BYTES) for n in range(12))
        results = await asyncio.gather(*puts, return_exceptions=True)
        assert [each.failure.code for each in results if each] == ["store_quota_exceeded"] * 8
        kept = f"c{results.index(None)}"
        await store.run("bob", put, "b", 1000)

        assert await other.run("ann", Transaction.get, TABLE, kept)
        for tenant, name in [("bob", kept), ("", kept), ("ann", "b"), ("ann", "\0"), ("ann", "\ud800")]:
            assert await store.run(tenant, Transaction.get, TABLE, name) is None
        assert await store.run("bob", lambda tx: tx.delete(TABLE, TABLE.c.id == kept)) == 0

        await store.run("ann", Transaction.update, TABLE, kept, expires_at=1)
        assert await store.run("ann", Transaction.get, TABLE, kept) is None
        await store.sweep()
        assert await store.run("ann", Transaction.lock) == 3000


@pytest.mark.parametrize("files_url", [None, "memory://bucket/files"])
async def test_contents_are_private_charged_and_erased_when_they_expire(tmp_path, files_url):
    umask = os.umask(0)
    try:
        with opened({"store_url": f"sqlite:///{tmp_path}/a/s.db"}, store_files_url=files_url) as store:
            await store.write("ann", "blob", 0, b"0123456789")
            await store.write("ann", "blob", 1, b"ab")
            assert [await store.read("blob", 0, 2, 5), await store.read("blob", 1)] == [b"234", b"ab"]
            assert await store.run("ann", Transaction.lock) == 12
            assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")} == {0o600, 0o700}
            await store.run("ann", blobs.discard, "blob")
            await store.sweep()
            assert await store.run("ann", Transaction.lock) == 0
            with refused("store_unavailable"):
                await store.read("blob", 0)
    finally:
        os.umask(umask)


async def test_an_orphaned_task_goes_to_one_replica_that_has_its_model_and_the_first_is_fenced_off(
    store_settings,
):
    with opened(store_settings) as store:
        taken = []

        async def work(task):
            taken.append(task)
            await asyncio.Event().wait()

        stranger, *workers = [Worker(store, [model].copy) for model in ("other", "m", "m", "m")]
        for worker in (stranger, *workers):
            worker.register("kind", work)
        first = await store.run("ann", tasks.add, "t", "kind", "m", time.time() + 60)
        await workers[0].tend()
        await store.run("", tasks.renew, [first], for_s=0)
        await stranger.tend()
        await asyncio.sleep(0)
        assert not taken

        await asyncio.gather(*(worker.tend() for worker in workers))
        await asyncio.sleep(0)
        assert taken == [first._replace(attempt=2)]
        await store.run("ann", tasks.hold, taken[0])
        with refused("lease_lost"):
            await store.run("ann", tasks.hold, first)

        await asyncio.gather(*(worker.stop() for worker in workers))
        assert await store.run("", tasks.acquire, ["kind"], ["m"], 9) == [first._replace(attempt=3)]


async def test_a_full_disk_refuses_writes_and_still_reads(tmp_path):
    def fill(tx):
        tx.execute.__self__.exec_driver_sql("PRAGMA max_page_count = 1")
        put(tx, "large", 2**20)

    with opened({"store_url": f"sqlite:///{tmp_path}/s.db"}) as store:
        await store.run("", put, "small")
        with refused("store_unavailable", "disk is full"):
            await store.run("", fill)
        assert await store.run("", Transaction.get, TABLE, "small")
        assert await store.run("", Transaction.lock) == ROW_BYTES


async def test_a_lost_database_is_found_again(postgresql):
    with opened({"store_url": postgresql.new_database()}) as store:
        await store.run("", put, "c")
        postgresql.stop()
        try:
            with refused("store_unavailable", "its database failed"):
                await store.run("", Transaction.get, TABLE, "c")
        finally:
            postgresql.start()
        assert await store.run("", Transaction.get, TABLE, "c")


async def test_a_later_format_and_another_file_are_refused_and_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "later")) as later:
        later.executescript(
            "CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES ('99')"
        )
    (tmp_path / "notes").write_text("not a database" * 100)
    for name, reason in [("later", "later release"), ("notes", "its database failed")]:
        with (
            opened({"store_url": f"sqlite:///{tmp_path}/{name}"}) as store,
            refused("store_unavailable", reason),
        ):
            await store.run("", put, "c")
    assert (tmp_path / "notes").read_text() == "not a database" * 100


async def test_a_server_that_keeps_nothing_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with opened({}) as store:
        await Worker(store).tend()
        assert not list(tmp_path.iterdir())
        await store.run("", put, "c")
        assert (tmp_path / "stopline/store.db").exists()


def test_servers_share_a_default_store_only_if_they_share_their_keys(tmp_path):
    def place(*keys, **settings):
        config = Settings.parse(settings).part(StoreConfig).for_realm(Keys(*keys).realm)
        return config.sqlite_path, config.files_folder

    one, other = tmp_path / "one", tmp_path / "other"
    one.write_text("ann: sk-ann-1")
    other.write_text("ann: sk-ann-2")
    places = [place(), place("sk-1"), place("sk-2"), place(None, str(one)), place(None, str(other))]
    assert len({path for each in places for path in each}) == 2 * len(places)
    one.write_text("ann: sk-ann-3")
    assert [place("sk-1"), place("sk-1", str(one))] == [places[1], places[3]]
    assert place("sk-1", store_url="sqlite:////s.db") == place("sk-2", store_url="sqlite:////s.db")


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"store_url": "postgresql://u:secret@h/d"}, "PGPASSWORD"),
        ({"store_url": "postgresql://h/d?password=secret"}, "PGPASSWORD"),
        ({"store_files_url": "ftp://u:secret@h/d"}, "environment"),
        ({"store_url": "sqlite:///here.db"}, "absolute"),
        ({"store_url": "sqlite:///:memory:"}, "absolute"),
        ({"store_url": "mysql://h/d"}, "must be sqlite"),
        ({"store_files_url": "files"}, "absolute"),
    ],
)
def test_wrong_urls_are_refused_without_quoting_a_password(settings, advice):
    with pytest.raises(StartupError, match=advice) as caught:
        Settings.parse(settings)
    assert "secret" not in str(caught.value)
