"""Runs the tutorial as it stands in the page. Its first block installs, which other tests cover."""

import contextlib
import io
import os
import re
import runpy
import shlex
import sys
import warnings
from pathlib import Path
from unittest import mock

from tests.conftest import HAS_GPU
from tests.support.in_process import service, tiletune
from tiletune.client import refresh, registry
from tiletune.client.winners import miss_reporter

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
ADDRESS = "http://127.0.0.1:8720"


class Shell:
    """Knows the few kinds of line that the page has. Its service listens on a free port, in place of `ADDRESS`."""

    def __init__(self, stack):
        self._stack, self._url = stack, None

    def run(self, line):
        words, variables = shlex.split(line.replace(ADDRESS, self._url) if ADDRESS in line else line), {}
        while "=" in words[0]:
            variables.update([words.pop(0).split("=", 1)])
        match words:
            case ["export", "TRITON_INTERPRET=1"] if HAS_GPU:
                return ""
            case ["export", *assignments]:
                os.environ.update(each.split("=", 1) for each in assignments)
                return ""
            case ["tiletune", "serve", "&"]:
                self._url = self._stack.enter_context(service()).url
                return ""
            case ["tiletune", *arguments]:
                done = tiletune(*arguments, env=os.environ | variables)
                assert done.returncode == 0, done.stderr
                return done.stdout
            case ["python", *arguments]:
                return run_program(arguments, variables)
        raise AssertionError(f"cannot run {line!r}")


def run_program(arguments, variables):
    """In this process, which spares an import of torch each time."""
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(sys, "argv", arguments),
        mock.patch.dict(registry.kernels, clear=True),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        refresh()
        runpy.run_path(arguments[0], run_name="__main__")
        miss_reporter.flush()
    return output.getvalue()


def shows(output, line):
    """Spacing and numbers may differ, and `…` stands for anything."""
    output, line = (re.sub(r"[0-9][0-9,.]*", "0", " ".join(text.split())) for text in (output, line))
    return re.search(".*".join(map(re.escape, line.split("…"))), output)


def test_it_leads_from_a_default_config_to_served_winners(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    # A busy machine may need more than the second that a program gives the service.
    monkeypatch.setattr("tiletune.client.winners.device_winners.LONGEST_WAIT_SECONDS", 60)
    monkeypatch.setattr(miss_reporter, "EXIT_SECONDS", 60)
    (_, install), *blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGE.read_text())
    assert "pip install" in install
    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        shell, output = Shell(stack), ""
        for language, text in blocks:
            if language == "python":
                Path("add.py").write_text(text)
            elif language == "sh":
                output = "".join(map(shell.run, text.splitlines()))
            else:
                assert [line for line in text.splitlines() if not shows(output, line)] == [], output
    assert "exact, from the service" in output
