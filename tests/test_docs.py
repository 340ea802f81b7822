"""The manual against the code: its links lead somewhere, and the reference leaves nothing out."""

import importlib
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.release import interface
from tiletune.client import registry

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE = "\n".join(file.read_text() for marker in ROOT.glob("*/py.typed") for file in marker.parent.rglob("*.py"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    """Each relative link's file and anchor."""
    for link in re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def reference(name="*"):
    return "\n".join(page.read_text() for page in (ROOT / "docs" / "reference").glob(f"{name}.md"))


def missing(names, text):
    assert names
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w/-])", text))


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.relative_to(ROOT)}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {file for file, _ in links(readme)} == {readme}


def test_the_reference_has_every_command_and_names_its_options_beside_it():
    introduction, *parts = re.split(r"(?m)^## (?=tiletune )", reference("commands"))
    sections = {part.partition("\n")[0]: part for part in parts} | {"tiletune": introduction}
    for fact in interface.commands():
        if found := re.fullmatch(r"(tiletune(?: [a-z]+)*)(?: (--\S+) takes .*)?", fact):
            command, option = found.groups()
            section = introduction if option == "--json" else sections[" ".join(command.split()[:2])]
            assert not missing([option or command], section), fact


def test_the_reference_has_every_route_and_no_other(store):
    route = r"(?:GET|POST|PUT|DELETE) /[\w/{}]+"
    served = {fact for fact in interface.routes(store) if re.fullmatch(route, fact)}
    assert set(re.findall(route, reference("http-api"))) == served


def test_the_reference_has_every_variable_and_no_other():
    variable = r"TILETUNE_[A-Z_]+"
    assert set(re.findall(variable, reference("environment"))) == set(re.findall(variable, SOURCE))


def test_the_reference_has_every_public_python_name():
    names = [name for package in interface.PACKAGES for name in importlib.import_module(package).__all__]
    assert missing([*names, *(name for _, name in interface.OTHER_NAMES)], reference()) == []


@pytest.mark.parametrize("page", ["code-tour.md", "design.md"])
def test_the_names_that_describe_the_code_are_in_it(page):
    quoted = re.findall(r"`([\w.]+)`", (ROOT / "docs" / page).read_text())
    assert {word for name in quoted for word in name.split(".")} - set(re.findall(r"\w+", SOURCE)) == set()


def module_on(page, folder):
    """Runs the first Python block of a how-to page, and returns its names."""
    (source, *_) = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / "how-to" / page).read_text())
    (file := folder / "example.py").write_text(source)
    return runpy.run_path(str(file))


def test_the_kernel_that_the_manual_adds_launches(device, tmp_path):
    with mock.patch.dict(registry.kernels):
        example, x = module_on("add-a-kernel.md", tmp_path), torch.randn(1000, device=device)
        assert torch.equal(example["relu"](x), example["RELU"].reference(x))


def test_the_strategy_that_the_manual_adds_tries_hints_and_then_neighbours(tmp_path):
    configs = [{"M": m, "N": n} for m in range(3) for n in range(3)]
    strategy = module_on("add-a-strategy.md", tmp_path)["Greedy"](configs, seed=0, hints=[4])
    assert strategy.ask(1) == [4]
    strategy.tell(4, 1.0)
    assert [sorted(strategy.ask(4)) for _ in range(3)] == [[1, 3, 5, 7], [0, 2, 6, 8], []]
