"""Opens SQLite or PostgreSQL, brings it to the current format, and runs transactions on it."""

import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, inspect, make_url, select, text

from stopline.app.store import errors
from stopline.app.store.config import StoreConfig
from stopline.app.store.sql.transaction import Transaction
from stopline.app.store.storage import private

Result = TypeVar("Result")

REVISION = "1"  # the newest in `migrations/versions`

_WAIT_S = 5  # for a connection or a lock
_PRAGMAS = ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON")
_MIGRATION_LOCK = 0x73746F70  # any number that no other user of the database has chosen
_migrating = threading.Lock()  # Alembic's context is global


class Database:
    """For any number of threads. It touches nothing until the first transaction."""

    def __init__(self, config: StoreConfig) -> None:
        self._config = config
        self._engine: Engine | None = None

    @property
    def is_unused(self) -> bool:
        return self._config.is_sqlite and not self._engine and not self._config.sqlite_path.exists()

    def transact(self, tenant: str, work: Callable[[Transaction], Result]) -> Result:
        with (self._engine or self._open()).connect() as connection:
            with connection.begin():
                result = work(tx := Transaction(connection, tenant, self._config))
            if tx.has_deleted and self._config.is_sqlite:
                with suppress(sqlite3.OperationalError):  # the journal still has what was deleted
                    connection.connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)").close()
            return result

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()

    def _open(self) -> Engine:
        config = self._config
        engine = _open_sqlite(config.sqlite_path) if config.is_sqlite else _open_postgresql(config.store_url)
        try:
            with engine.connect() as connection, _migrating, connection.begin():
                _migrate(connection)
        except BaseException:
            engine.dispose()
            raise
        self._engine = self._engine or engine
        return self._engine


def _open_sqlite(path: Path) -> Engine:
    private.make_folder(path.parent)
    if not path.exists():  # closing any descriptor of the file would drop this process's locks on it
        path.touch(0o600)  # SQLite gives its journal the same mode
    url = URL.create("sqlite", database=str(path))
    engine = create_engine(url, connect_args={"timeout": _WAIT_S}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None  # or the driver would begin transactions itself, and late
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # a reader that turns writer fails without waiting

    return engine


def _open_postgresql(given: str | None) -> Engine:
    url = make_url(given or "").set(drivername="postgresql+psycopg")
    timeouts = {"connect_timeout": _WAIT_S, "tcp_user_timeout": 2000 * _WAIT_S, "keepalives_idle": _WAIT_S}
    url = url.update_query_dict({name: str(value) for name, value in timeouts.items()} | dict(url.query))
    engine = create_engine(url, pool_pre_ping=True, hide_parameters=True)

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        """A replica that hangs in a transaction must not hold its tenant's lock for ever."""
        connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{2 * _WAIT_S}s'")

    return engine


def _read_revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.execute(text("SELECT version_num FROM alembic_version")).scalar()


def _migrate(connection: Connection) -> None:
    if _read_revision(connection) == REVISION:
        return
    from alembic import command, config, util  # slow to import, and seldom needed

    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", f"{__package__}:migrations")
    try:
        command.upgrade(settings, REVISION)
    except util.CommandError as error:
        raise errors.unavailable("a later release of Stopline wrote it, or another program") from error
