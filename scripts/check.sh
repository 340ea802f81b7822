#!/usr/bin/env bash
# Style, types and import layers. Run from the repository's root with the development tools on PATH.
set -euo pipefail

ruff check .
ruff format --check .

# mypy and import-linter do not follow the package-dir mapping, so they get a tree of links in its shape.
mkdir -p build/types/tiletune
for marker in */py.typed; do
  ln -sfn "../../../${marker%/*}" "build/types/tiletune/${marker%/*}"
done
mypy -p tiletune
PYTHONPATH=build/types lint-imports
