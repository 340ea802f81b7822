"""`tiletune export` and `tiletune import`."""

import contextlib
import dataclasses
import gzip
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from tiletune.cli import machine, options
from tiletune.cli.output import print_json
from tiletune.client.winners import http
from tiletune.core import snapshots
from tiletune.core.errors import BadInput
from tiletune.core.files import read_content, replacing
from tiletune.core.snapshots import Form

REQUEST_SECONDS = 1800
LARGEST_DOWNLOAD = 2**33


def export(
    file: Annotated[Path, typer.Argument(help="JSON; a name in .csv gets the trials as CSV. .gz compresses either.")],
    trials: Annotated[bool, typer.Option("--trials", help="Add every trial to the winners.")] = False,
    kernel: Annotated[str | None, typer.Option(metavar="NAME", help="Only this kernel's results.")] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Only this device's results.")] = None,
    url: options.Url = None,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Write the winners, or all trials, to a file."""
    is_csv = file.name.lower().removesuffix(".gz").endswith(".csv")
    form = Form.CSV if is_csv else Form.TRIALS if trials else Form.WINNERS
    if url := options.service_url(url, db):
        asked = {"form": form.value, "kernel": kernel, "device": device}
        content = http.get(url, "/v1/export", asked, REQUEST_SECONDS, most_bytes=LARGEST_DOWNLOAD)
        if not content.startswith(b'"kernel",' if is_csv else b'{"format":'):
            raise http.not_our_service(url)
        with _writing(file) as write:
            write(content)
    else:
        from tiletune.store import Store
        from tiletune.store.db.database import require_existing
        from tiletune.store.transfer.exports import Selection

        require_existing(db)  # A mistyped name would replace a good file with an empty one.
        store = Store(db)
        with contextlib.closing(store.database), _writing(file) as write:
            store.export(form, Selection(kernel, device), write)
    size = file.stat().st_size
    if as_json:
        print_json({"file": str(file), "form": form, "bytes": size})
    else:
        what = {Form.WINNERS: "the winners", Form.TRIALS: "the winners and all trials", Form.CSV: "all trials"}[form]
        print(f"Wrote {what} to {file} ({size:,} bytes).")


def import_(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="A snapshot, gzipped or not.")] = None,
    shipped: Annotated[bool, typer.Option("--shipped", help="The results that came with the package.")] = False,
    db: options.Database = None,
    as_json: options.Json = False,
) -> None:
    """Add a snapshot's results to the database."""
    if (file is None) != shipped:
        raise BadInput("name a file, or give --shipped")
    if os.environ.get("TILETUNE_URL") and not (db or os.environ.get("TILETUNE_DB")):
        raise BadInput("TILETUNE_URL names a service, but an import goes into a database; name it with --db")
    with _blaming(path := file or snapshots.SHIPPED_TRIALS_PATH):
        content = snapshots.decode_archive(read_content(path))
    store = machine.open_for_writing(db)
    with _blaming(path):
        added = store.merge(content)
    machine.update_cache(store, also={record.problem.device.key for record in content.snapshot.records})
    if as_json:
        print_json(dataclasses.asdict(added))
    else:
        print(f"New in {store.database.name}: {added.winners} winners, {added.trials} trials, {added.faults} faults.")
        if added.winners_skipped:
            reasons = "were there already or are withdrawn, or yield to a newer one, a pin or a fault"
            print(f"{added.winners_skipped} winners {reasons}.")
        if added.runs_withdrawn:
            print(f"{added.runs_withdrawn} runs are withdrawn in the file, and now here too.")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        remedy = "nothing was imported; give a JSON file that `tiletune export` wrote"
        raise BadInput(f"cannot import {path}: {error}; {remedy}") from error


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[Callable[[bytes], object]]:
    try:
        if _belongs_to_database(path) or (path.exists() and not path.is_file()):
            raise BadInput(f"{path} is a database, a folder or a device, so it is left as it is; name a file")
        with replacing(Path(os.path.realpath(path))) as file:
            if path.suffix.lower() == ".gz":
                # With no name and no time in it, the same results give the same bytes.
                with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed:
                    yield packed.write
            else:
                yield file.write
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror or error}; name a file in a writable folder") from error


def _belongs_to_database(path: Path) -> bool:
    """SQLite keeps part of a database in files beside it."""
    if not (main := Path(re.sub(r"-(wal|shm|journal)$", "", str(path)))).is_file():
        return False
    with main.open("rb") as file:
        return file.read(16).startswith(b"SQLite format")
