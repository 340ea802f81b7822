import importlib.util
import itertools
import sys

import pytest

from tiletune.core.code_hash.digest import code_hash

pytestmark = pytest.mark.oldest_triton

SOURCE = '''
import triton
import triton.language as tl

SCALE = tl.constexpr(2)
WARPS = {"small": 4}
SPACE = [1, 2]
seen = {}

@triton.jit
def helper(x):
    return x * SCALE

@triton.jit
def kernel(x_ptr, BLOCK: tl.constexpr):
    """Doubles."""
    tl.store(x_ptr, helper(tl.load(x_ptr)))

def launch(config, x):
    seen[f"{len(x):>4}"] = True
    kernel[(1,)](x, config["BLOCK"], num_warps=WARPS["small"])
'''
NUMBERS = itertools.count()


@pytest.fixture
def hash_of(tmp_path):
    def load(source):
        path = tmp_path / f"module{next(NUMBERS)}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return code_hash(module.launch)

    return load


def test_the_hash_is_the_same_on_every_python_and_triton(hash_of):
    assert hash_of(SOURCE) == "a84272365b1e911b"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import triton\n", "\n\n# A comment.\nimport triton\n"),
        ("Doubles.", "Other words."),
        ("x * SCALE", "(x  *  SCALE)  # twice"),
        ("SPACE = [1, 2]", "SPACE = [1, 2, 3]"),
        ("seen = {}", "seen = {'a': 1}"),
    ],
)
def test_what_is_not_part_of_the_build(hash_of, old, new):
    assert hash_of(SOURCE.replace(old, new)) == hash_of(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [("x * SCALE", "x + SCALE"), ("constexpr(2)", "constexpr(3)"), ('"small": 4', '"small": 8'), ("(1,)", "(2,)")],
)
def test_what_is_part_of_the_build(hash_of, old, new):
    assert hash_of(SOURCE.replace(old, new)) != hash_of(SOURCE)


@pytest.mark.parametrize(
    "launcher",
    [
        "def launch(config, x): sibling.launch(config, x)",
        "def launch(config, x):\n    from sibling import kernel\n    kernel[(1,)](x)",
        "def launch(config, x):\n    import sibling as other\n    other.kernel[(1,)](x)",
        "def run(kernel, config, x): kernel[(1,)](x)\nlaunch = functools.partial(run, sibling.kernel)",
        "kernels = dict(a=sibling.kernel)\ndef launch(config, x): kernels['a'][(1,)](x)",
        "class Op:\n    def __call__(self, *args): self.kernel[(1,)]()\nlaunch = Op()\nlaunch.kernel = sibling.kernel",
        "class Op:\n    def run(self): self.go()\n    def go(self): sibling.kernel[(1,)]()\nlaunch = Op().run",
    ],
    ids=["helper", "inner from", "inner import", "partial", "dict", "callable object", "method"],
)
def test_an_edit_shows_however_the_launcher_reaches_its_kernel(tmp_path, launcher):
    def hash_with(source):
        (tmp_path / "sibling.py").write_text(source)
        (tmp_path / "outer.py").write_text("import functools, sibling\n" + launcher)
        for name in ("sibling", "outer"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return code_hash(importlib.import_module("outer").launch)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert (
            hash_with(SOURCE) == hash_with(SOURCE + "# same") != hash_with(SOURCE.replace("x * SCALE", "x + x * SCALE"))
        )
