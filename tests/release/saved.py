"""What `record.py` saved of the first release. These files are never written again."""

import gzip
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "data" / "release_0.1.0"


def saved(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes())
