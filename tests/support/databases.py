"""New databases that have the schema already, as copying one is faster than migrating it."""

import contextlib
import shutil
import sqlite3
import uuid

import pytest

from tiletune.store import Store

# For a long test whose queries other tests run on both databases. PostgreSQL is the stricter one.
sqlite_only_if_exhaustive = pytest.mark.parametrize(
    "new_database", [pytest.param("sqlite", marks=pytest.mark.exhaustive), "postgresql"], indirect=True, scope="module"
)


class SqliteTemplate:
    def __init__(self, folder):
        self._path = folder / "template.db"
        Store(str(self._path)).database.close()

    def copy_to(self, path):
        shutil.copy(self._path, path)
        with contextlib.closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(_new_identity())


class PostgresTemplate:
    def __init__(self, server):
        self._server = server
        Store(server.new_database("migrated")).database.close()

    def copy(self):
        url = self._server.new_database(template="migrated")
        self._server.execute(_new_identity(), url)
        return url


def _new_identity():
    return f"UPDATE revision SET store_id = '{uuid.uuid4().hex}'"
