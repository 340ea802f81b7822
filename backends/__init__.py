"""Opens the backend that a command works on, a database or a service. Start reading at `open_backend`."""

import threading

from tiletune.backends.http import HttpBackend
from tiletune.backends.sharing import SharingBackend

__all__ = ["open_backend"]


def open_backend(
    url: str | None,
    db: str | None,
    *,
    writes: bool = False,
    must_exist: bool = False,
    stop: threading.Event | None = None,
) -> SharingBackend:
    """Opens the service at `url`, or without one the database `db`. The caller closes it.

    Args:
        url: The service. The commands differ in how they read `TILETUNE_URL`, so it is not read here.
        db: A SQLite file or a database's URL. None means `TILETUNE_DB`, else the file in the user's data folder.
        writes: Refuses a read-only database now, rather than after the first measurement.
        must_exist: Refuses a SQLite file that is not there, rather than making an empty one.
        stop: A worker's stop event. With it, uploads to a service wait on disk until the service has them.

    Raises:
        BadInput: The URL is malformed, or the database cannot be used.
    """
    if url:
        return HttpBackend(url, stop)
    # SQLAlchemy takes longer to import than a request to a service takes.
    from tiletune.backends.database import SharingStore
    from tiletune.store.db.database import require_existing

    if must_exist:
        require_existing(db)
    return SharingStore(db, writes=writes)
