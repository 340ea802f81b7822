"""Help and tables on a terminal of 80 columns."""

import dataclasses
import tomllib
from pathlib import Path

import pytest
import typer.main
from rich.cells import cell_len

from tests.support.in_process import tiletune, tiletune_json
from tests.support.records import H100, RUN, SPECS, finals, offer, shape
from tiletune.cli.app import app
from tiletune.cli.output import print_table
from tiletune.core.jobs import JobRequest
from tiletune.core.records import Build, Problem
from tiletune.core.values import describe

ROOT = Path(__file__).parents[2]
LANDSCAPE = ROOT / "tests" / "data" / "landscapes" / "sdd_block128_density25.json.gz"
SPEC = dataclasses.replace(SPECS["swiglu"], name="fla.ops.gated_delta_rule.chunk.chunk_gated_delta_rule_fwd_kernel_h")
BUILD = Build("3.6.0+git0123abcd", "0123456789abcdef+0123456789abcdef")
CONFIG = {f"BLOCK_SIZE_{letter}": 1024 for letter in "ABCDEFGH"}
AXES = ["rows=128", "width=5760", "dtype=bfloat16"]


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def shown(*words):
    done = tiletune(*words)
    assert done.returncode == 0, done.stderr
    assert max(map(cell_len, done.stdout.splitlines())) <= 80, done.stdout
    return done.stdout


def commands(command=None, words=()):
    yield words, (command := command or typer.main.get_command(app))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


def test_every_help_text_is_shown_whole():
    for words, command in commands():
        text = "".join(shown(*words, "--help").split())
        for each in (command, *command.params, *getattr(command, "commands", {}).values()):
            assert "".join((each.help or "").split()) in text, (words, each.name)


def test_the_version_is_the_projects():
    assert (
        shown("--version") == f"tiletune {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"
    )


def test_each_command_fits_and_shows_all_that_it_would_on_a_wide_terminal(store, monkeypatch):
    run = dataclasses.replace(RUN, card="GPU-01234567-89ab-cdef-0123-456789abcdef", host="node-17." * 6)
    store.enrol(dataclasses.replace(offer(H100), run=run, specs=[SPEC], builds={SPEC.name: BUILD}))
    store.add_finals(problem := Problem(SPEC.name, shape(), H100, BUILD), run, finals(CONFIG))
    store.set_pin(problem, CONFIG)
    store.submit(JobRequest(SPEC.name, "NVIDIA RTX PRO 6000 Blackwell Server Edition", [shape(), shape(1)]))
    for words in [
        ["workers"],
        ["pin"],
        ["jobs"],
        ["jobs", "show", 1],
        ["jobs", "submit", SPEC.name, *AXES, "--device", "A100"],
        ["jobs", "cancel", 1],
        ["best", SPEC.name, *AXES, "--device", H100.name],
        ["best", "swiglu", *AXES, "--device", H100.name],
        ["explain", "swiglu", *AXES],
        ["kernels"],
        ["doctor"],
        ["replay", LANDSCAPE, "--budget", 2, "--strategy", "random"],
    ]:
        narrow = shown(*words)
        with monkeypatch.context() as patch:
            patch.setenv("COLUMNS", "1000")
            wide = tiletune(*words).stdout
        assert missing_letters(narrow, wide) <= set("note"), words  # A note that is empty has no label.


def missing_letters(narrow, wide):
    """A long word may be wrapped, and its parts then lie between other columns' words."""
    return {letter for letter in "".join(wide.split()) if narrow.count(letter) < wide.count(letter)}


def test_the_table_of_tune_fits_and_holds_its_whole_config():
    words = ["tune", "swiglu", "rows=4", "width=64", "dtype=float32", "--budget", 1]
    (result,), text = tiletune_json(*words)["results"], " ".join(shown(*words).split())
    assert all(part in text for part in ("rows=4 width=64 dtype=float32", "1 ok", describe(result["config"])))


def test_columns_move_under_their_row_only_where_the_table_is_too_wide(capsys, monkeypatch):
    for columns in ("80", "24"):
        monkeypatch.setenv("COLUMNS", columns)
        print_table(("id", "name", "config"), [("1", "[b]核", "A=1 B=22 C=333 D=4"), ("22", "x" * 22, "")], notes=1)
    assert capsys.readouterr().out.splitlines() == [
        "id  name                    config",
        "1   [b]核                   A=1 B=22 C=333 D=4",
        "22  xxxxxxxxxxxxxxxxxxxxxx",
        "id  name",
        "1   [b]核",
        "  config: A=1 B=22 C=333",
        "          D=4",
        "22  xxxxxxxxxxxxxxxxxxxx",
        "    xx",
    ]
