"""Reads `--db` and `TILETUNE_DB`, and names a database without its password."""

import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from sqlalchemy import URL, exc, make_url

from tiletune.core import passwords
from tiletune.core.errors import BadInput
from tiletune.core.folders import data_folder

ESCAPING = "write a password's @ as %40 and its & as %26, or give it in PGPASSWORD"
_FORMS = "a file's path, sqlite:///FILE or postgresql://USER@HOST/NAME"
_PLAINLY_A_PATH = re.compile(r"(\.{0,2}|~\w*)/(?!/)")
# A mistyped URL, libpq's keywords, or a line of .pgpass.
_CONNECTION_STRING = re.compile(
    r"\s*(postgres(ql)?:|(host|hostaddr|dbname|user|port)\s*=[^/]*\s\w+\s*=|[^:]+:(\d+|\*)(:[^:]+){3})", re.IGNORECASE
)
# What the parser takes for a user and password when a password in the query holds an @.
_HOST_AND_QUERY = re.compile(r"[^:?]*(:\d+)?(/[^?;]*)?[?;]")
_USUAL_PARAMETER = re.compile(r"host(addr)?|port|dbname|user|options|application_name|connect_timeout|ssl[a-z]+")


class Location(NamedTuple):
    url: URL
    """For the driver alone."""
    public_url: str
    path: Path | None
    """Of a SQLite file."""
    doubtful_name: str | None
    """If a part of the password may have been taken for a host, name or parameter: all that is safe to show."""

    @property
    def name(self) -> str:
        return self.doubtful_name or str(self.path or self.public_url)


def locate(given: str | None) -> Location:
    """`given` is a URL or a file's path; the default is `TILETUNE_DB`, else the user's data folder."""
    text = given or os.environ.get("TILETUNE_DB") or str(data_folder() / "tiletune.db")
    try:
        url = make_url(text) if "://" in text else URL.create("sqlite", database=text)
    except (exc.ArgumentError, ValueError):
        # The parser's error quotes what it took for a port.
        raise BadInput(f"cannot read the database URL; give {_FORMS}, and {ESCAPING}") from None
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return _server(url.set(drivername="postgresql+psycopg"), text)
    if url.drivername not in ("sqlite", "sqlite+pysqlite") or url.host:
        raise BadInput(f"cannot use the database {passwords.beginning(text)}; give {_FORMS}")
    return _file(_without_secret_parameters(url))


def _file(url: URL) -> Location:
    if (name := url.database or "") in ("", ":memory:"):
        raise BadInput(f"cannot use a database in memory; give {_FORMS}")
    path = Path(name).expanduser().resolve()
    is_suspect = passwords.has_password_parameter(name) or (
        not _PLAINLY_A_PATH.match(name) and bool(passwords.may_hold_password(name) or _CONNECTION_STRING.match(name))
    )
    if is_suspect and not os.access(path, os.F_OK):
        raise BadInput(
            f"the database looks like a connection string, so no file of that name is made; give {_FORMS}, "
            "and begin an unusual path with ./"
        )
    url = url.set(database=str(path))
    return Location(url, "sqlite:///***", path, "***") if is_suspect else Location(url, str(url), path, None)


def _server(url: URL, text: str) -> Location:
    credentials = ":".join(filter(None, (url.username, url.password)))
    holds_parameter = passwords.has_password_parameter(credentials)
    if (holds_parameter and _HOST_AND_QUERY.match(credentials)) or "@" in (url.host or ""):
        raise BadInput(f"cannot tell where the password ends in the database URL; {ESCAPING}")
    public = _without_secret_parameters(url).render_as_string()
    if passwords.has_password_parameter(unquote(public)):
        return Location(url, passwords.beginning(text), None, passwords.beginning(text))
    after_secret = itertools.dropwhile(lambda name: not _is_secret(name), url.query)
    is_doubtful = (
        not all(_is_secret(name) or _USUAL_PARAMETER.fullmatch(name) for name in after_secret)
        or (passwords.may_hold_password(text) and _has_later_at(url, text))
        or holds_parameter
        or ":" in (url.username or "")
    )
    return Location(url, public, None, passwords.beginning(text) if is_doubtful else None)


def _has_later_at(url: URL, text: str) -> bool:
    """Whether an @ follows a colon, other than the one that the parser took for the end of the password."""
    return text.partition("://")[2].partition(":")[2].count("@") > (url.password is not None)


def _is_secret(parameter: str) -> bool:
    return passwords.has_password_parameter(f"?{parameter}=")


def _without_secret_parameters(url: URL) -> URL:
    return url.difference_update_query(filter(_is_secret, url.query))
