"""Sweep, store, serve, launch: tunes the starter suite from nothing, then uses it from another process."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import TILETUNE, empty_state, report, run_json, table
from tiletune.core.values import describe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment, tune = empty_state(folder), [*TILETUNE, "tune", "--suite", "starter", "--json"]
        first, first_seconds = run_json(tune, environment)
        second, second_seconds = run_json(tune, environment)
        (folder / "tuned.json").write_text(json.dumps(second))

        serve = [*TILETUNE, "serve", "--port", "0", "--json"]
        with subprocess.Popen(serve, env=environment, stdout=subprocess.PIPE, text=True) as service:
            try:
                url = json.loads(service.stdout.readline())["url"]
                # With no cached winners, only the service can give this program its configs.
                elsewhere = {**environment, "TILETUNE_URL": url, "TILETUNE_CACHE": str(folder / "other")}
                program = [sys.executable, "-m", "benchmarks.served_program", str(folder / "tuned.json"), "--time"]
                used, _ = run_json(program, elsewhere)
            finally:
                service.terminate()

    measured = [sum(result["measured"] for result in run["results"]) for run in (first, second)]
    rows = [
        (
            f"{row['kernel']} {describe(row['shape'])}",
            *(f"{row[name]:.2f}" if name in row else "" for name in ("default", "tuned", "peer")),
            *(f"{row[name] / row['tuned']:.2f}x" if name in row else "" for name in ("default", "peer")),
        )
        for row in used
    ]
    report(
        output,
        "end_to_end",
        {"first": first, "second": second, "served": used},
        table(("shape", "default µs", "tuned µs", "peer µs", "over default", "over peer"), rows),
        f"First run: {measured[0]} trials in {first_seconds:.0f} s. Second: {measured[1]} in {second_seconds:.0f} s.",
    )
    if measured[1]:
        sys.exit("The second run measured again.")


if __name__ == "__main__":
    main()
