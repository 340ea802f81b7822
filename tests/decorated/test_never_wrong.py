"""Generated kernels with planted faults, tuned, edited, moved and launched in any order.

TILETUNE_TESTS_SEEDS sets how many orders are tried.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import random
import warnings

import pytest

from tiletune.backends.sharing import share_winners
from tiletune.client import refresh
from tiletune.core import snapshots
from tiletune.core.errors import NoRightConfig
from tiletune.core.snapshots import Form
from tiletune.store import Store

SOURCE = """
import torch, triton
import triton.language as tl
from tiletune.client import autotune

@autotune({{"BLOCK": {blocks}}}, ["n"], name="generated", ranged={ranged}, reference={reference})
@triton.jit
def kernel(x_ptr, state_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < (n // BLOCK * BLOCK if BLOCK == {dropped_tail} else n)
    x, state = tl.load(x_ptr + offsets, inside), tl.load(state_ptr + offsets, inside)
    if BLOCK != {skipped_update}:
        tl.store(state_ptr + offsets, (state.to(tl.float32) + 0.00390625).to(tl.float16), inside)
    result = x * {factor}
    if BLOCK == {stale_accumulator}:
        result += tl.load(out_ptr + offsets, inside)
    tl.store(out_ptr + offsets, result, inside)

def expected(args):
    return {{"out_ptr": args["x_ptr"] * {factor}, "state_ptr": args["state_ptr"] + 0.00390625}}

def is_right(n, device, stale=0.0, launch=None):
    args = {{"x_ptr": torch.rand(n, device=device) + 1, "state_ptr": (1 + torch.rand(n, device=device) / 2).half()}}
    wanted, args["out_ptr"] = expected(args), torch.full([n], stale, device=device)
    (launch or kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)])(*args.values(), n)
    return all(torch.equal(args[name], value) for name, value in wanted.items())

def is_right_untuned(n, device, stale):
    return is_right(n, device, stale, lambda *args: kernel.fn[(triton.cdiv(n, {blocks}[0]),)](*args, {blocks}[0]))
"""
FAULTS = ("dropped_tail", "skipped_update", "stale_accumulator")
SIZES = (64, 96, 100, 128, 200)


class Project:
    def __init__(self, chance, folder):
        self._chance, self._folder, self._revisions = chance, folder, []
        self.has_reference, self._ranged = chance.random() < 0.5, chance.choice([[], ["n"]])
        self.edit()

    def edit(self):
        """A new revision, whose largest block is the fastest and most often at fault; or an old one again."""
        chance = self._chance
        if self._revisions and chance.random() < 0.3:
            self.source = chance.choice(self._revisions)
        else:
            blocks = chance.sample([16, 32, 128], 3)
            faults = {name: chance.choice([0, 0, 0, 128, 128, 32]) for name in FAULTS}
            reference = "lambda args: expected(args)" if self.has_reference else None
            self.source = SOURCE.format(blocks=blocks, ranged=self._ranged, reference=reference, factor=2, **faults)
        self._revisions.append(self.source)
        (path := self._folder / f"revision{len(self._revisions)}.py").write_text(self.source)
        self.module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("generated", path))
        spec.loader.exec_module(self.module)


def move_results(tuner, folder, number):
    """To another database, as if to another machine."""
    tuner.results.export(Form.TRIALS if number % 2 else Form.WINNERS, (pieces := []).append)
    tuner.results = Store(str(folder / f"moved{number}.db"))
    tuner.results.merge(snapshots.decode_archive(b"".join(pieces)))
    share_winners(tuner.results, tuner.machine.device)
    refresh()
    return contextlib.closing(tuner.results.database)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TILETUNE_TESTS_SEEDS", 4))))
def test_no_order_of_events_gives_a_silent_wrong_result(tune_program, tuner, device, tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    project, told = Project(chance, tmp_path), set()
    with contextlib.ExitStack() as stack:
        for number, event in enumerate(["tune", *chance.choices(["tune", "edit", "move"], [3, 2, 1], k=4)]):
            if event == "tune":
                n, stale = chance.choice(SIZES), chance.choice([0.0, 5.0])
                (outcome,) = tune_program(functools.partial(project.module.is_right, n, device, stale))
                if not isinstance(outcome, Exception) and project.has_reference:
                    told.add((project.source, n, stale))
            elif event == "edit":
                project.edit()
            else:
                monkeypatch.setenv("TILETUNE_CACHE", str(tmp_path / f"cache{number}"))
                stack.enter_context(move_results(tuner, tmp_path, number))
            for n, stale in itertools.product(SIZES, [0.0, 5.0]):
                must_be_right = project.module.is_right_untuned(n, device, stale) or (project.source, n, stale) in told
                try:
                    with warnings.catch_warnings(action="ignore"):
                        is_right = project.module.is_right(n, device, stale)
                except NoRightConfig:
                    is_right = False
                assert is_right or not must_be_right, f"n={n}, {stale=} after event {number}, {event}:{project.source}"
