import gzip
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import COMMAND
from tiletune.core.errors import BadInput
from tiletune.tuner.landscapes.files import read_landscape
from tiletune.tuner.replay import Replay, replay, replay_landscape
from tiletune.tuner.search import STRATEGIES
from tiletune.tuner.search.ordered import Random

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("no_earlier_garbage")]

ROOT = Path(__file__).parents[2]
LANDSCAPES = sorted((ROOT / "tests/data/landscapes").rglob("*.json.gz"))
RECORDED = ROOT / "tests/data/landscapes/sdd_block128_density25.json.gz"
# Braces, a quote and a two-byte letter inside a string, to trip a reader that mends cut files carelessly.
LABEL = '}é"{'


def cache_text(*results):
    """A cache file with a config per result, which is a time or the fields to use in its place."""
    entries = [
        {"block": 16 * number, "label": LABEL, **(result if isinstance(result, dict) else {"time": result})}
        for number, result in enumerate(results, start=1)
    ]
    cache = {f"{entry['block']},{LABEL}": entry for entry in entries}
    document = {"tune_params_keys": ["block", "label"], "tune_params": {"label": [LABEL]}, "cache": cache}
    return json.dumps(document, indent=1, ensure_ascii=False)


@pytest.fixture
def write(tmp_path):
    def write(content, name="space.json"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_budget_beyond_the_space_finds_its_best(write, strategy):
    found = replay(write(cache_text(2.0, "CompilationFailedConfig", 0.5)), budget=99, seed=0, strategy=strategy)
    assert found == Replay(
        config={"block": 48, "label": LABEL},
        evaluations=3,
        failures=1,
        fraction_of_best=1.0,
        time_us=500.0,
        best_time_us=500.0,
        space_size=3,
    )


def test_only_evaluated_configs_can_win_and_a_failure_costs_an_evaluation(write):
    found = replay(write(cache_text("RuntimeFailedConfig", 2.0, 0.5)), budget=2, seed=0, strategy="exhaustive")
    assert (found.config["block"], found.evaluations, found.time_us, found.fraction_of_best) == (32, 2, 2000.0, 0.25)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_space_of_failures_has_no_winner(write, strategy):
    found = replay(write(cache_text(*["InvalidConfig"] * 20)), budget=14, seed=0, strategy=strategy)
    assert (found.config, found.evaluations, found.fraction_of_best, found.best_time_us) == (None, 14, 0.0, None)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("budget", "batch"), [(1, 4), (13, 4), (17, 16)])
def test_the_budget_is_spent_exactly(strategy, budget, batch):
    assert replay(RECORDED, budget=budget, seed=0, strategy=strategy, batch=batch).evaluations == budget


def test_a_strategy_sees_parameters_and_the_times_of_what_it_asked_for(monkeypatch):
    names, asked, told = set(), [], []

    class Spy(Random):
        def __init__(self, configs, seed, hints=()):
            super().__init__(configs, seed)
            names.update(*configs)
            assert not hints

        def ask(self, count):
            asked.append(super().ask(count))
            return asked[-1]

        def tell(self, index, time):
            told.append(index)

    monkeypatch.setattr("tiletune.tuner.replay.strategy_named", lambda name: Spy)
    replay(RECORDED, budget=10, seed=0, strategy="spy")
    assert names == {"G", "TK", "SWAP", "num_warps", "num_stages"}
    assert [len(batch) for batch in asked] == [4, 4, 2]
    assert told == [index for batch in asked for index in batch]


def test_the_order_of_entries_does_not_reach_the_strategy(write):
    document = json.loads(gzip.decompress(RECORDED.read_bytes()))
    document["cache"] = dict(sorted(document["cache"].items(), key=lambda item: str(item[1]["time"])))
    assert read_landscape(write(json.dumps(document))) == read_landscape(RECORDED)


def test_learned_reaches_its_target_on_the_recorded_triton_spaces():
    landscapes = [read_landscape(path) for path in LANDSCAPES]
    assert len(landscapes) == 14
    fractions = [
        replay_landscape(landscape, budget=32, seed=seed, strategy="learned").fraction_of_best
        for landscape in landscapes
        for seed in range(12)
    ]
    assert statistics.fmean(fractions) >= 0.985  # Random search gives 0.96.


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("pack", "name"), [(gzip.compress, "space.json"), (bytes, "space.json.gz")])
def test_encoding_and_compression_are_told_from_the_content(write, encoding, pack, name):
    content = cache_text(2.0, 0.5).replace("\n", "\r\n").encode(encoding)
    landscape = read_landscape(write(pack(content), name))
    assert landscape.configs == ({"block": 16, "label": LABEL}, {"block": 32, "label": LABEL})
    assert landscape.times_us == (2000.0, 500.0)


@pytest.mark.parametrize(("encoding", "unit"), [("utf-8", 1), ("utf-16", 2)])
def test_a_file_cut_anywhere_gives_its_whole_entries(write, encoding, unit):
    text = cache_text({"time": 2.0, "times": [1.5, 2.5e-7]}, "RuntimeFailedConfig", 0.125)
    entry_end = "\n  }"
    ends = [
        len(text[: at + len(entry_end)].encode(encoding)) for at in range(len(text)) if text.startswith(entry_end, at)
    ]
    content = text.encode(encoding)
    for size in range(0, len(content), unit):
        path = write(content[:size])
        if whole := sum(end <= size for end in ends):
            found = read_landscape(path)
            assert (found.times_us, found.configs[0]["label"]) == ((2000.0, None, 125.0)[:whole], LABEL)
        else:
            with pytest.raises(BadInput):
                read_landscape(path)


@pytest.mark.parametrize(
    "failure",
    [
        "RuntimeFailedConfig",
        None,
        float("nan"),
        float("inf"),
        1e20,
        {"__error__": "x"},
        {"time": 0.1, "__error__": "x"},
    ],
    ids=str,
)
def test_failures_are_recognised(write, failure):
    assert read_landscape(write(cache_text(1, failure))).times_us == (1000.0, None)


def test_a_letter_that_the_terminal_lacks_is_escaped(write):
    command = [*COMMAND, "replay", write(cache_text(1.0)), "--budget", "1", "--strategy", "random"]
    assert rb"label=}\xe9" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_quoted_number_is_a_time(write):
    assert read_landscape(write(cache_text("0.25"))).times_us == (250.0,)


def test_values_of_any_json_type_can_be_searched(write):
    results = [{"label": label, "block": 1, "time": 1 + n} for n, label in enumerate([[1, 2], None, "a", *range(12)])]
    document = {"tune_params_keys": ["block", "label"], "cache": dict(enumerate(results))}
    found = replay(write(json.dumps(document)), budget=15, seed=0, strategy="learned")
    assert found.config == {"block": 1, "label": "[1, 2]"}


BAD_FILES = {
    "is empty": " \n",
    "not valid JSON": "block,time\n16,0.5\n",
    "not valid JSON.*line 2": '{"tune_params_keys": ["n"], "cache": {"1": {"n": 1, "time": 2},\n'
    '"2": {"n: 2, "time": 3},\n"3": {"n": 3, "time": 1},',
    "not valid JSON.*Extra data": cache_text(1.0) * 2,
    "compressed data is damaged": gzip.compress(cache_text(1.0).encode())[:-20],
    'no "cache"': "[1, 2]",
    "tune_params_keys": '{"cache": {}}',
    "records no configs": cache_text(),
    "is not an object": '{"tune_params_keys": ["block"], "cache": {"16": 0.5}}',
    "lacks the parameter 'block'": cache_text(1.0).replace('"block": 16,', ""),
    'neither "time" nor': cache_text({"GFLOP/s": 3.0}),
    "'32,.*not positive": cache_text(1.0, 0),
    "'0,5'.*neither milliseconds": cache_text("0,5"),
    "True.*neither milliseconds": cache_text(True),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_the_cause_and_a_remedy(write, cause):
    with pytest.raises(BadInput, match=rf"space\.json.*{cause}.*; \w+"):
        read_landscape(write(BAD_FILES[cause]))


@pytest.mark.parametrize("name", ["missing.json", ""], ids=["missing", "folder"])
def test_an_unreadable_path_is_refused(tmp_path, name):
    with pytest.raises(BadInput, match="cannot read"):
        read_landscape(tmp_path / name)


@pytest.mark.parametrize(("name", "value"), [("budget", 0), ("batch", -1), ("strategy", "genetic")])
def test_a_bad_argument_is_refused_by_name(name, value):
    with pytest.raises(BadInput, match=f"{name}.*{value}"):
        replay(RECORDED, **{"budget": 8, "seed": 0, "strategy": "random", name: value})


def test_the_benchmark_prints_its_table_without_gpu_libraries_or_warnings():
    program = "import sys, benchmarks.search as b; b.main(); assert not {'torch', 'triton'} & set(sys.modules)"
    command = [sys.executable, "-c", program, RECORDED, RECORDED, "--budget", "72", "--seeds", "2", "--batch", "16"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-2:] == [
        "| sdd_block128_density25 | 72 | 1.000 ± 0.000 | 1.000 ± 0.000 |",
        "| mean |  | 1.000 ± 0.000 | 1.000 ± 0.000 |",
    ]
