#!/usr/bin/env bash
# Install the wheel with the newest Python and torch that resolve, and test it away from the checkout.
set -euo pipefail
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
conda=$(command -v micromamba || command -v mamba || command -v conda)
export DLEXP_CACHE_DIR="$scratch/cache"
unset PYTHONDONTWRITEBYTECODE

"$UV" build --quiet --out-dir "$scratch/dist"
"$conda" create --quiet --yes --prefix "$scratch/env" --override-channels --channel conda-forge \
    'python<3.14' >/dev/null
python=$scratch/env/bin/python
install=("$UV" pip install --quiet --python "$python")
mkdir "$scratch/away"
cp -r tests pyproject.toml "$scratch/away"
cd "$scratch/away"

# As in a training environment, which has no MLflow.
"${install[@]}" 'torch<2.17' torchvision --requirement "$root/requirements-training.txt"
"${install[@]}" --no-deps "$scratch"/dist/*.whl
"$python" -c "import sys, torch; print(sys.version.split()[0], torch.__version__)"
"$python" -m dlexp check | grep "not tried.*MLflow"
"$python" -m dlexp watch tracking.enabled=false tests/watching/planted.py transform >/dev/null
"${install[@]}" pytest pytest-timeout hypothesis timm
"$python" -c "from dlexp.fields.images.turbo import compile_kernels; compile_kernels()"
"$python" -m pytest --quiet -m "not slow" tests/test_light.py \
    tests/transforms tests/watching/test_loop.py tests/training/test_batches.py

# A plain install tracks.
"${install[@]}" "$scratch"/dist/*.whl
"$scratch/env/bin/dlexp" dataset.synthetic.count=64 epochs=1 >/dev/null
test -f mlflow.db
