#!/usr/bin/env bash
# Build an environment in the folder $1 with PyG's compiled samplers and Quiver's CPU build.
# They need another torch than .venv has.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "make peers needs micromamba, mamba or conda on the PATH." >&2
    exit 1
}
rm -rf "$1"
mkdir -p "$(dirname "$1")"
target=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
"$conda" create --quiet --yes --prefix "$target" --override-channels --channel conda-forge \
    python=3.11 'pytorch=2.7.1=cpu*' torchvision pyg-lib pytorch_sparse setuptools >/dev/null
install=("${UV:-uv}" pip install --quiet --python "$target/bin/python")
"${install[@]}" --editable "$root" torch-geometric ninja pytest pytest-timeout hypothesis
PATH="$target/bin:$PATH" "${install[@]}" --no-build-isolation --no-deps torch-quiver==0.1.1
touch "$target/.installed"
