"""Peers, taken from their PyPI wheels into the ignored folder `.peers`. Run this module once to fetch them."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / ".peers"

# Each wheel, the part of it that is wanted, and where that goes.
PEERS = [
    ("vllm==0.12.0", "vllm/third_party/triton_kernels/", "triton_kernels/"),
    ("triton==2.3.1", "triton/ops/blocksparse/matmul.py", "old_blocksparse.py"),
    ("helion==1.4.0", "helion", "helion"),
    ("liger-kernel==0.8.7", "liger_kernel/", "liger_kernel/"),
]
_PLATFORMS = ["--platform=manylinux_2_31_x86_64", "--platform=manylinux_2_17_x86_64", "--python-version=3.12"]


def fetch() -> None:
    for requirement, part, target in PEERS:
        with tempfile.TemporaryDirectory() as folder:
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", *_PLATFORMS, "--dest", folder]
            subprocess.run([sys.executable, "-m", "pip", *download, requirement], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                for name in wheel.namelist():
                    if name.startswith(part) and not name.endswith("/"):
                        path = FOLDER / (target + name.removeprefix(part))
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(wheel.read(name))
    # It was a module inside Triton.
    old_op = FOLDER / "old_blocksparse.py"
    old_op.write_text(old_op.read_text().replace("from ... import", "from triton import"))


def make_importable() -> None:
    if not all((FOLDER / target).exists() for _, _, target in PEERS):
        sys.exit("The peers are missing; fetch them with `python -m benchmarks.peers`.")
    sys.path.append(str(FOLDER))


if __name__ == "__main__":
    fetch()
