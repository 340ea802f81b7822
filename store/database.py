"""Opens a database, brings its schema up to date, and hands out transactions."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DatabaseError, IntegrityError
from sqlalchemy.orm import Session

from tiletune.core.errors import BadInput, TiletuneError
from tiletune.core.folders import data_folder
from tiletune.store.schema import bring_up_to_date

BUSY_SECONDS = 30


class Database:
    def __init__(self, location: str | None = None) -> None:
        """`location` is a SQLite URL or a file's path; the default is `TILETUNE_DB`, else the user's data folder."""
        url = _parse(location or os.environ.get("TILETUNE_DB") or str(data_folder() / "tiletune.db"))
        self.url, self.path = url.render_as_string(), Path(url.database or "")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._engine = _sqlite_engine(url)
            bring_up_to_date(self._engine, str(self.path))
            _switch_to_wal(self._engine)
        except (OSError, DatabaseError, sqlite3.Error) as error:
            raise self._unusable(error) from error

    @contextlib.contextmanager
    def reading(self) -> Iterator[Session]:
        with self._transaction(self._engine) as session:
            yield session

    @contextlib.contextmanager
    def writing(self) -> Iterator[Session]:
        """Writers take turns, so what a transaction reads stays true until it commits."""
        with self._transaction(self._engine.execution_options(writes=True)) as session:
            yield session

    def check_writable(self) -> None:
        """Fails now rather than after the first measurement."""
        try:
            with self._engine.execution_options(writes=True).connect() as connection:
                connection.exec_driver_sql("UPDATE revision SET value = value + 1")
                connection.rollback()
        except DatabaseError as error:
            raise self._unusable(error) from error

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _transaction(self, engine: Engine) -> Iterator[Session]:
        try:
            with Session(engine, expire_on_commit=False) as session, session.begin():
                yield session
        except IntegrityError:
            raise
        except DatabaseError as error:
            raise TiletuneError(f"the database {self.path} failed: {error.orig}; what it held is kept") from error

    def _unusable(self, error: Exception) -> BadInput:
        cause = getattr(error, "orig", error)
        return BadInput(f"cannot use the database {self.path}: {cause}; name a writable one with --db or TILETUNE_DB")


def _parse(location: str) -> URL:
    try:
        url = make_url(location) if "://" in location else URL.create("sqlite", database=location)
    except (ArgumentError, ValueError) as error:
        raise BadInput("cannot read the database URL; write it as sqlite:///FILE, or give a file's path") from error
    if url.drivername not in ("sqlite", "sqlite+pysqlite") or url.host or url.database in (None, "", ":memory:"):
        raise BadInput(f"cannot use the database {url}: it must be a SQLite file, written as sqlite:///FILE or a path")
    return url.set(database=str(Path(url.database or "").expanduser().resolve()))


def _sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": BUSY_SECONDS}, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None  # The driver's own BEGIN comes too late, and never before DDL.
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")

    return engine


def _switch_to_wal(engine: Engine) -> None:
    """Readers then never wait for a writer. The switch ignores the busy timeout, so it is retried."""
    deadline = time.monotonic() + BUSY_SECONDS
    with contextlib.closing(engine.raw_connection()) as connection:
        while True:
            try:
                connection.cursor().execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
