"""The package as users install it, used outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHAPE = ["swiglu", "rows=4", "width=64", "dtype=float32"]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_tune_then_best(source, tmp_path):
    clone, home = tmp_path / "clone", tmp_path / "venv"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tests"))
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, clone, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *words, cwd=clone)
        requirement = f"git+{clone.as_uri()}"

    # The new environment borrows the dependencies of this one, but not its link to the checkout.
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (site / "dependencies.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    run(home / "bin/python", "-m", "pip", "install", *offline, "--ignore-installed", requirement, cwd=tmp_path)
    shutil.rmtree(clone)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"dependencies.pth", "tiletune"}

    tuned = json.loads(run(home / "bin/tiletune", "tune", *SHAPE, "--budget", 3, "--json", cwd=tmp_path))
    best = json.loads(run(home / "bin/tiletune", "best", *SHAPE, "--json", cwd=tmp_path))
    assert (best["match"], best["config"]) == ("exact", tuned["results"][0]["config"])
