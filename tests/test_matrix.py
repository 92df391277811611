"""Every dataset on every loader and two storages, against its library read directly."""

import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import transforms

import dlexp
from dlexp.cli import main
from dlexp.errors import StallError
from dlexp.loaders.ray.instance import Instance
from tests.datasets.test_custom import custom
from tests.graphs import CORA, check_epoch
from tests.support import (
    SMALL,
    eventually,
    keys_of,
    noise,
    ray_folders,
    table_rows,
    upload,
    whole_epoch,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_ray():
    """One instance for all, as in a program that has started Ray itself."""
    instance = Instance(None, 2)
    yield
    instance.close()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("matrix"), np.random.default_rng(0)
    for folder in ("images/a", "images/b c", "volumes", "parquet"):
        (root / folder).mkdir(parents=True)
    for n in range(11):
        noise(20 + n, 16, n).save(root / f"images/{'a' if n < 5 else 'b c'}/{n:02d}.jpg")
        np.save(root / f"volumes/{n:02d}_x.npy", rng.random((2, 3, 4, 5), np.float32))
        np.save(root / f"volumes/{n:02d}_y.npy", rng.integers(0, 4, (1, 3, 4, 5), np.uint8))
    for n, count in enumerate((3, 26)):
        table = pa.table(
            {"x": rng.random(count), "tags": [[str(i)] * (i % 3) for i in range(count)]}
        )
        pq.write_table(table, root / f"parquet/{n}.parquet", row_group_size=10)
    names = [str(path.relative_to(root / "images")) for path in root.rglob("*.jpg")]
    (root / "list.csv").write_text("\n".join(sorted(names, reverse=True)))
    assert main(["pack", f"{root}/images", f"{root}/shards", "--shard-mb", "0.005"]) == 0
    return root


@pytest.fixture(scope="module", params=["posix", "minio"])
def storage(request, data):
    if request.param == "posix":
        return [f"storage.root={data}"]
    minio = request.getfixturevalue("minio")
    upload(data, minio.backing.open("matrix"))
    keys = keys_of(minio.settings | {"root": "bench/matrix"})
    return ["storage=s3", "storage.client=boto3", *keys]


@pytest.fixture(params=["torch", "pipeline", "ray"])
def words(request, storage):
    if request.param == "ray":
        request.getfixturevalue("shared_ray")
    return [*storage, f"loader={request.param}", "loader.workers=2", "loader.batch_size=4"]


def check_images(data, found):
    recipe = transforms.Compose(
        [transforms.Resize(8), transforms.CenterCrop(8), transforms.PILToTensor()]
    )
    files = sorted(data.rglob("*.jpg"))
    assert sorted(found["id"].tolist()) == list(range(11))
    for sample, image, label in zip(found["id"], found["image"], found["label"], strict=True):
        assert image.equal(recipe(Image.open(files[sample]))) and label == (sample >= 5)


def test_images(data, words):
    more = ["dataset.path=images", "dataset.decoder=pillow", "sampler=shuffle"]
    check_images(data, whole_epoch(*words, *SMALL, *more))


def test_shards(data, words):
    more = ["dataset=shards", "dataset.path=shards", "dataset.decoder=pillow", "sampler=shuffle"]
    check_images(data, whole_epoch(*words, *SMALL, *more))


def test_volumes(data, words):
    found = whole_epoch(*words, "dataset=volumes", "dataset.path=volumes")
    for name, part in (("image", "x"), ("label", "y")):
        assert np.array_equal(
            found[name], [np.load(f) for f in sorted(data.rglob(f"*_{part}.npy"))]
        )


def test_files(data, words):
    found = whole_epoch(
        *words, "dataset=files", "dataset.path=images", f"dataset.list={data}/list.csv"
    )
    assert found["size"].tolist() == [f.stat().st_size for f in sorted(data.rglob("*.jpg"))[::-1]]


def test_parquet(data, words):
    expected = pq.read_table(data / "parquet").to_pylist()
    assert table_rows(*words, "dataset.path=parquet") == [
        {"#": n, **r} for n, r in enumerate(expected)
    ]


def test_a_graph_comes_through_ray(shared_ray):
    check_epoch(CORA, [3, 3], "new", "loader=ray", "loader.batch_size=64")


def test_large_arrays_come_through_ray_writable(data, shared_ray):
    words = [f"dataset.path={data}/images", "loader.batch_size=4", "dataset.decoder=pillow"]
    with dlexp.batches([*words, "loader=ray"]) as batches:
        images = [batch["image"].add_(1) for batch in batches]
    assert torch.cat(images).equal(whole_epoch(*words, "loader=pipeline")["image"] + 1)


@pytest.mark.slow
def test_rays_own_readers(data, shared_ray):
    words = [f"storage.root={data}", "loader=ray", "loader.native=true", "loader.batch_size=4"]
    check_images(data, whole_epoch(*words, *SMALL, "dataset.path=images", "sampler=shuffle"))
    expected = [{"#": -1, **row} for row in pq.read_table(data / "parquet").to_pylist()]
    assert table_rows(*words, "dataset.path=parquet") == expected
    assert table_rows(*words, "dataset.path=parquet", "dataset.limit=5") == expected[:5]
    for more, message in (
        ("dataset.decoder=turbo", "decodes for itself"),
        ("on_error=skip", "cannot skip"),
    ):
        with pytest.raises(dlexp.UsageError, match=message):
            whole_epoch(*words, "dataset.path=images", more)


def test_ray_with_a_users_dataset_a_bad_sample_and_a_dying_worker(shared_ray):
    with dlexp.batches(custom("Squares", "loader=ray", "on_error=skip", bad=3)) as batches:
        next(iter(batches))  # a pass that is left early
        squares = [n for batch in batches for n in batch["data"]["square"].tolist()]
    assert squares == [n * n for n in range(20) if n != 3]
    for fault, message in (({"bad": 9}, "sample 9: ValueError"), ({"fatal": 9}, "A worker died")):
        with (
            dlexp.batches(custom("Squares", "loader=ray", **fault)) as batches,
            pytest.raises(dlexp.DlexpError, match=message),
        ):
            list(batches)


def test_a_stuck_ray_worker_is_a_stall_in_any_thread_and_a_fork_is_refused(shared_ray):
    with dlexp.batches(
        custom("Squares", "loader=ray", "stall_timeout_s=1", count=2, pause=4)
    ) as batches:
        with ThreadPoolExecutor(1) as pool, pytest.raises(StallError, match="Ray's workers"):
            pool.submit(list, batches).result()
        if not (child := os.fork()):
            try:
                iter(batches)
            except dlexp.DlexpError as error:
                os._exit(0 if "ray would hang here" in str(error) else 1)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_a_private_ray_is_measured_ends_on_time_and_leaves_nothing(monkeypatch):
    # Other tests may have a Ray of their own. This one's processes inherit a mark.
    mark = uuid.uuid4().hex
    monkeypatch.setenv("DLEXP_TEST_MARK", mark)
    folders, done = set(), threading.Event()

    def raylets():
        found = psutil.process_iter(["name", "environ", "cmdline"])
        ours = [p for p in found if (p.info["environ"] or {}).get("DLEXP_TEST_MARK") == mark]
        return [process for process in ours if process.info["name"] == "raylet"]

    def look():
        while not (folders or done.wait(0.5)):
            folders.update(ray_folders(raylets()))

    threading.Thread(target=look, daemon=True).start()
    more = ["loader=ray", "duration_s=0.5", "epochs=2", "profile=true"]
    result = dlexp.run(custom("Squares", *more, count=4000, pause=0.005))
    assert (result.error, result.ran["ray"]) == (None, "private")
    assert all(0 < epoch.samples == epoch.audit.planned < 4000 for epoch in result.epochs)
    assert result.summary.peak_memory_bytes > 0
    known = [epoch.cpu_s for epoch in result.epochs if epoch.cpu_s is not None]
    assert all(seconds > 0 for seconds in known)
    said = any("CPU time is unknown" in note for note in result.notes)
    assert said == (result.epochs[1].cpu_s is None)
    assert "user_code.py" in Path(result.folder, result.profile).read_text()
    done.set()
    assert folders and not raylets()
    eventually(lambda: not any(folder.exists() for folder in folders))
