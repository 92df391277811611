"""Small data, and ways to run dlexp, that tests share."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import dlexp
from dlexp.config.jobs import expand
from dlexp.demo.generate import write_all

REPO = Path(__file__).parents[1]
PER_CLASS = 10
SMALL = ["dataset.dtype=uint8", "dataset.resize=8", "dataset.crop=8"]
QUICK = [*SMALL, "loader.batch_size=8", "loader.workers=2", "epochs=1", "tracking.enabled=false"]
NO_GPU = "there is no GPU"
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason=NO_GPU)


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_TORCH_XLA": "0"}
OFFLINE["LITDATA_DISABLE_VERSION_CHECK"] = "1"


def slow(*values):
    """Mark one case of a parametrised test as slow, so that `make test` leaves it out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def numbered_path(root, sample):
    return root / f"class{sample // PER_CLASS:02d}" / f"{sample:03d}.jpg"


def write_numbered(root, count):
    """Image i is a flat grey of level 4 * i, and its label is i // PER_CLASS."""
    for sample in range(count):
        path = numbered_path(root, sample)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24 + sample, 20), (4 * sample,) * 3).save(path, quality=100)
    return root


def write_table(path, rows, group_rows, first=0, bad_group=None):
    """A Parquet file whose column `n` counts from `first`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"n": np.arange(first, first + rows)})
    pq.write_table(table, path, row_group_size=group_rows, compression=None, use_dictionary=False)
    if bad_group is not None:
        with open(path, "r+b") as file:
            file.seek(pq.read_metadata(path).row_group(bad_group).column(0).data_page_offset)
            file.write(b"\xff" * 16)


def checked_ids(batch):
    """The ids of a uint8 batch of numbered images, after checking that pixels and labels agree."""
    ids = batch["id"]
    assert ids.dtype == batch["label"].dtype == torch.int64
    assert torch.equal(batch["label"], ids // PER_CLASS)
    assert (batch["image"].flatten(1) == 4 * ids[:, None]).all()
    return ids.tolist()


def noise(width, height, seed=0):
    """Full-range noise: the hardest case for agreeing with Pillow's resize."""
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def whole_epoch(*overrides):
    with dlexp.batches(overrides) as batches:
        parts = list(batches)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def table_rows(*overrides, **options):
    """An epoch of a table as Python rows, each with its id under "#"."""
    rows = []
    with dlexp.batches(["dataset=parquet", *overrides], **options) as batches:
        for batch in batches:
            columns = {"#": batch["id"], **batch["columns"]}
            lists = [c.tolist() for c in columns.values()]
            rows += [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]
    return rows


def experiment(*overrides):
    return expand(overrides).jobs[0].experiment


def open_store(*overrides, path):
    built = experiment(*overrides, f"dataset.path={path}")
    return built.storage.open(path, built.stall_timeout_s)


def listed(store):
    return dict(store.list(lambda name: False))


may_need_services = True


def needs(installed, name):
    assert may_need_services, f"`make test` runs without {name}: mark this test as slow"
    if not installed:
        pytest.skip(f"{name} is not installed: run `make services`")


def keys_of(settings):
    """A local server's settings as overrides."""
    return [
        f"storage.{key}=" + (f"[{','.join(value)}]" if isinstance(value, list) else value)
        for key, value in settings.items()
        if value
    ]


def upload(folder, store):
    files = [path for path in folder.rglob("*") if path.is_file()]

    def send(path):
        store.write(str(path.relative_to(folder)), path.read_bytes())

    write_all(send, files, lambda done, total: None)


def start(*arguments, prefix=(), through=(), **options):
    return subprocess.Popen(
        [*prefix, sys.executable, *through, "-m", "dlexp", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def cli(*arguments, **options):
    """The exit status and all output of `python -m dlexp`."""
    process = start(*arguments, **options)
    output = process.communicate()[0]
    return process.returncode, output


def mounting(commands):
    """A prefix for `cli`, under which dlexp has mounts of its own."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{commands} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    return prefix


def two_ranks(code, *arguments):
    """What each printed. The code gets its rank, and then the arguments."""
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, *map(str, [rank, *arguments])],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | LOOPBACK,
        )
        for rank in range(2)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    return outputs


def read_until(process, text):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if text in line:
            return line
    raise AssertionError(f"{text!r} never came:\n{''.join(seen)}")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def results_here():
    return [
        json.loads(path.read_text())
        for path in sorted(Path().glob("**/result.json"))
        if "mlruns" not in path.parts
    ]


def mlflow_runs(uri=None, name="dlexp"):
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{Path('mlflow.db').absolute()}")
    return client, client.search_runs([client.get_experiment_by_name(name).experiment_id])


def noting(folder, *more):
    return [
        "step=custom",
        "step.factory._target_=tests.user_code.noting",
        f"step.factory.folder={folder}",
        *(f"step.factory.{word}" for word in more),
    ]


def noted(folder):
    return sorted(int(word) for file in folder.glob("*.ids") for word in file.read_text().split())


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def ray_folders(processes):
    words = [word for process in processes if not gone(process) for word in process.cmdline()]
    return {Path(word.partition("=")[2]) for word in words if word.startswith("--temp_dir=")}


def python(code, **environment):
    """Run code in a process of its own, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
