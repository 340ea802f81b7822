#!/usr/bin/env bash
# Makes a virtual environment with tiletune and its development tools. Usage: scripts/set_up.sh PYTHON FOLDER
set -euo pipefail
python=$1 venv=$2
pip=("$venv/bin/python" -m pip --disable-pip-version-check)

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tiletune needs Python 3.11; try make PYTHON=python3.11")'
has() { "$1" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$2"; }

if [ ! -x "$venv/bin/python" ]; then
  # A torch that is already installed spares a download of gigabytes.
  "$python" -m venv $(has "$python" torch && echo --system-site-packages) "$venv"
  # The pip that comes with Python 3.11 takes twice as long over these dependencies.
  "${pip[@]}" install --quiet --upgrade pip
fi

torch=()
if ! nvidia-smi -L >/dev/null 2>&1 && [ ! -e /dev/kfd ]; then
  echo "No GPU found: kernels will run in Triton's interpreter, on tiny shapes."
  if ! has "$venv/bin/python" torch; then
    cpu_build=$("${pip[@]}" index versions torch 2>/dev/null | grep -oE '[0-9.]+\+cpu' | sort -V | tail -n 1 || true)
    if [ -n "$cpu_build" ] && printf '2.11\n%s\n' "$cpu_build" | sort -VC; then
      torch=("torch==$cpu_build")
    fi
  fi
fi
extras=dev,triton
# A Triton under another name, such as triton-rocm, would be overwritten.
if has "$venv/bin/python" triton && ! "${pip[@]}" show --quiet triton 2>/dev/null; then extras=dev; fi
echo "Installing into $venv ${torch[*]:-}"
# setuptools warns of a folder that is named like the package, whether or not there is one.
PYTHONWARNINGS='ignore:Editable installation' "${pip[@]}" install --quiet --constraint constraints.txt \
  ${torch[@]+"${torch[@]}"} --editable ".[$extras]"
