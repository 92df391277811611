"""`dlexp.batches` and `dlexp.run` leave the caller's process as they found it."""

import json
import os
import warnings

import pytest
from PIL import Image

import dlexp
from dlexp.runtime import process_state
from tests.support import QUICK, noise, python, whole_epoch

# Libraries are imported first: what an import does to the process is the library's own doing.
CHANGES = """
import json, logging, os, resource, signal, sys, threading, warnings
import {imports}, numba, PIL.Image, scipy.special, threadpoolctl, torch
import dlexp
from dlexp.seeding import global_states

def state():
    return {{
        **{{f"${{name}}": value for name, value in os.environ.items()}},
        **{{number.name: signal.getsignal(number) for number in signal.Signals}},
        **global_states(),
        "filters": list(warnings.filters),
        "pixels": PIL.Image.MAX_IMAGE_PIXELS,
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "torch threads": torch.get_num_threads(),
        "our threads": [t.name for t in threading.enumerate() if t.name.startswith("dlexp")],
        "logging": [logging.getLogger(name).level for name in ("", "mlflow", "ray.data")],
        "excepthook": sys.excepthook,
        "folder": os.getcwd(),
    }}

resource.setrlimit(resource.RLIMIT_NOFILE, (int(os.environ["FILES"]), 4096))
for verb, *words in {calls}:
    before = state()
    if verb == "run":
        assert dlexp.run(words).error is None
    else:
        with dlexp.batches(words) as batches:
            assert list(batches)
    after = state()
    print(json.dumps([name for name in before | after if before.get(name) != after.get(name)]))
"""


def changes(imports, *calls, files=1024, **environment):
    code = CHANGES.format(imports=imports, calls=calls)
    lines = python(code, FILES=str(files), **environment).splitlines()
    return [json.loads(line) for line in lines if line.startswith("[")]


@pytest.mark.slow
def test_batches(numbered):
    images = ["batches", f"dataset.path={numbered}", *QUICK, "dataset.max_pixels=900000000"]
    volumes = ["batches", "dataset=volumes", "dataset.synthetic.side=4", "dataset.crop=2"]
    calls = [[*images, "loader.workers=9"], [*images, "loader=pipeline"], volumes]
    assert changes("numpy", *calls, files=120) == [[]] * 3


@pytest.mark.slow
def test_a_run_with_mlflow(numbered, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_MODEL_CATALOG_URI"):
        monkeypatch.delenv(name)  # dlexp sets them before it imports MLflow
    run = ["run", f"dataset.path={numbered}", *QUICK, "tracking.enabled=true"]
    first, second = changes("numpy", run, run)
    assert set(first) <= {"filters", "logging"} and second == []  # so does MLflow, when imported


@pytest.mark.slow
def test_ray_and_a_remote_store(numbered, monkeypatch):
    words = ["batches", f"dataset.path={numbered}", *QUICK]
    gcs = [*words, "storage=gcs", "storage.local=true", "loader=pipeline"]
    first, second, ray = changes("aiohttp", gcs, gcs, [*words, "loader=ray"])
    assert second == [] and not [name for name in first if name.startswith("$")]
    assert set(ray) <= {"filters", "logging"}  # Ray sets its own up when it is imported


def test_a_variable_lasts_while_anything_is_open_and_yields_to_the_programs_own(monkeypatch):
    with process_state.held():
        with process_state.held():
            process_state.default_variable("DLEXP_TEST_A", "ours")
            process_state.default_variable("DLEXP_TEST_B", "ours")
        assert os.environ["DLEXP_TEST_A"] == "ours"
        monkeypatch.setitem(os.environ, "DLEXP_TEST_B", "theirs")
    assert ("DLEXP_TEST_A" in os.environ, os.environ["DLEXP_TEST_B"]) == (False, "theirs")


@pytest.mark.parametrize("decoder", ["pillow", "torchvision", "turbo"])
def test_pillows_limit_is_the_programs_own_between_batches(tmp_path, monkeypatch, decoder):
    noise(40, 40).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    words = [f"dataset.path={tmp_path}", f"dataset.decoder={decoder}", "loader.workers=0"]
    with warnings.catch_warnings(action="error"):
        assert len(whole_epoch(*words, "dataset.recipe=train")["id"]) == 1
    with dlexp.batches(words) as batches:
        next(iter(batches))
        with pytest.raises(Image.DecompressionBombError):
            Image.open(tmp_path / "a.png")
