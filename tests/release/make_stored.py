"""Store one of each thing that users keep, with the dlexp that is on PYTHONPATH.

    python tests/release/make_stored.py tests/release/COMMIT/stored.tar.xz

The archive names no machine: its folder reads as ROOT, which the test replaces with its own.
"""

import io
import platform
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from PIL import Image

ROOT = "/@root@"
SMALL = ["dataset.path=images", "dataset.dtype=uint8", "dataset.resize=8", "dataset.crop=8"]
SMALL += ["dataset.decoder=pillow", "loader.batch_size=4", "loader.workers=1"]


def dlexp(folder, *words):
    command = [sys.executable, "-u", "-m", "dlexp", *words]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)


def finish(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output


def store(folder):
    for sample in range(20):  # as tests.support.write_numbered
        path = folder / f"images/class{sample // 10:02d}/{sample:03d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24 + sample, 20), (4 * sample,) * 3).save(path, quality=100)
    finish(dlexp(folder, "pack", "images", "shards", "--shard-mb", "0.005"))
    finish(dlexp(folder, *SMALL, "hydra.run.dir=run"))
    untracked = [*SMALL, "tracking.enabled=false"]
    brief = ["storage.delay_ms=20", "tune.trial_s=0.4", "tune.budget_s=1", "hydra.run.dir=tune"]
    finish(dlexp(folder, "tune", *untracked, *brief))
    shutil.rmtree(folder / "tune/trials")
    finish(dlexp(folder, "-m", *untracked, "seed=1,2", "repeats=2", "hydra.sweep.dir=sweep"))
    slow = ["step=sleep", "step.ms=50", "loader=torch,pipeline", "seed=1,2"]
    cut = dlexp(folder, "-m", *SMALL, *slow, "hydra.sweep.dir=interrupted")
    next(line for line in cut.stdout if "[2/4] Running" in line)
    cut.send_signal(signal.SIGINT)
    finish(cut, 130)
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        (folder / "mlflow.sql").write_text("\n".join(database.iterdump()))
    for file in folder.glob("mlflow.db*"):
        file.unlink()


def archive(folder, target):
    with tarfile.open(target, "w:xz") as packed:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            data = file.read_bytes()
            if file.suffix not in (".jpg", ".tar"):
                data = data.replace(bytes(folder), ROOT.encode())
                for quote in "\"'":
                    host = f"{quote}{platform.node()}{quote}"
                    data = data.replace(host.encode(), f"{quote}host{quote}".encode())
            info = tarfile.TarInfo(str(file.relative_to(folder)))
            info.size = len(data)
            packed.addfile(info, io.BytesIO(data))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store(Path(scratch))
        archive(Path(scratch), sys.argv[1])
