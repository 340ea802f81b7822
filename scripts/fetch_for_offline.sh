#!/usr/bin/env bash
# Fills .peers and .wheels for scripts/gpu.sh, on a machine with a network.
# The wheels are what a PyTorch image usually lacks. Name more packages as arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

"$python" -m benchmarks.peers
rm -rf .wheels
"$python" -m pip download --quiet --only-binary=:all: --dest .wheels \
  --python-version "${GPU_PYTHON_VERSION:-3.12}" --platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 \
  alembic clevercsv cloudpickle fastapi msgspec prometheus-client sqlalchemy tenacity uvicorn filecheck "$@"
