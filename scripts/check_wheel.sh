#!/usr/bin/env bash
# Build the wheel, install it into an environment of its own, and run it from an empty folder.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$UV" build --quiet --out-dir "$scratch/dist"
"$UV" venv --quiet --no-project --python .venv/bin/python "$scratch/env"
"$UV" pip install --quiet --python "$scratch/env/bin/python" --constraint constraints.txt \
    "$scratch"/dist/*.whl
mkdir "$scratch/empty"
cd "$scratch/empty"
DLEXP_CACHE_DIR="$scratch/cache" "$scratch/env/bin/dlexp" dataset.synthetic.count=64 epochs=1
test -f mlflow.db
