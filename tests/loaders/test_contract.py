"""What every loader owes, in each of its modes."""

import gc
import threading

import psutil
import pytest
import torch

import dlexp
from dlexp.testing import check_loader
from tests.support import SMALL, checked_ids, eventually, experiment, numbered_path, write_numbered

MODES = [
    "loader=torch loader.workers=0",
    "loader=torch loader.workers=2",
    "loader=torch loader.workers=2 loader.persistent_workers=false dataset.decoder=turbo",
    "loader=pipeline loader.workers=0 loader.prefetch=0",
    "loader=pipeline loader.workers=0 loader.prefetch=2",
    "loader=pipeline loader.workers=3 loader.prefetch=0",
    "loader=pipeline loader.workers=3",
    "loader=pipeline loader.workers=3 dataset.decoder=pillow",
    "loader=pipeline loader.workers=3 loader.processes=2",
    "loader=pipeline loader.workers=2 loader.decoded_cache=memory loader.decoded_cache_mb=0.015",
]


@pytest.fixture(params=MODES)
def opened(request):
    def open_batches(path, *overrides, **options):
        words = [f"dataset.path={path}", *SMALL, "loader.batch_size=8", *request.param.split()]
        return dlexp.batches([*words, *overrides], **options)

    return open_batches


@pytest.mark.slow
@pytest.mark.parametrize("mode", [mode for mode in MODES if "dataset." not in mode])
def test_the_checks_that_ship(mode):
    check_loader(experiment(*mode.split()).loader)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["sequential", "shuffle"])
def test_id_label_and_pixels_stay_together_when_skipping(opened, tmp_path, sampler):
    write_numbered(tmp_path, 50)
    bad = [0, 7, *range(16, 24), 30, 49]  # 16 to 23 are a whole batch
    for sample in bad[1:]:
        numbered_path(tmp_path, sample).write_bytes(
            numbered_path(tmp_path, sample).read_bytes()[:300]
        )
    with opened(tmp_path, "on_error=skip", f"sampler={sampler}") as batches:
        numbered_path(tmp_path, 0).unlink()
        for _ in range(2):
            ids = [i for batch in batches for i in checked_ids(batch)]
            assert sorted(ids) == [i for i in range(50) if i not in bad]
            assert [sample for sample, _ in batches.skipped] == bad


def test_an_error_comes_after_the_batches_before_it(opened, tmp_path):
    write_numbered(tmp_path, 50)
    for sample in (20, 22, 25):
        numbered_path(tmp_path, sample).write_bytes(b"")
    ids = []
    with opened(tmp_path) as batches, pytest.raises(dlexp.SampleError, match=r"020\.jpg") as error:
        for batch in batches:
            ids += checked_ids(batch)
    assert ids == list(range(16))
    assert "Traceback" not in str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keep",
    [
        lambda t: t,
        lambda t: t[1:, 0],
        lambda t: t.numpy()[1:],
        lambda t: torch.from_dlpack(t.detach()),
    ],
    ids=["tensor", "view", "array", "dlpack"],
)
def test_a_kept_batch_is_never_overwritten(opened, numbered, keep):
    with opened(numbered, "dataset.resize=64", "dataset.crop=64", "sampler=shuffle") as batches:
        kept = [keep(batch["image"]) for number, batch in enumerate(batches) if number % 3 == 1]
        copies = [torch.as_tensor(view).clone() for view in kept]
        for _ in range(3):
            gc.collect(0)
            assert sum(len(checked_ids(batch)) for batch in batches) == 50
    assert all(torch.equal(torch.as_tensor(v), c) for v, c in zip(kept, copies, strict=True))


def test_leaving_mid_epoch_leaves_nothing_behind(opened, numbered):
    def running():
        return {t for t in threading.enumerate() if "dlexp" in t.name} | set(
            psutil.Process().children()
        )

    before = running()
    with opened(numbered) as batches:
        abandoned = iter(batches)
        assert checked_ids(next(abandoned)) == list(range(8))
        assert [i for batch in batches for i in checked_ids(batch)] == list(range(50))
        if hasattr(batches, "state_dict"):  # a pass that can resume goes on where it was
            assert checked_ids(next(abandoned)) == list(range(8, 16))
        else:
            with pytest.raises(dlexp.DlexpError, match="newer pass"):
                next(abandoned)
        unfinished = iter(batches)
        next(unfinished)
    eventually(lambda: running() <= before)


def test_more_workers_than_samples(opened, numbered):
    with opened(numbered, "dataset.limit=1") as batches:
        assert [checked_ids(batch) for batch in batches] == [[0]]


def test_tasks_of_many_rows_are_cut_into_batches(opened, tmp_path, request):
    sizes, first = [1, 30, 3, 3, 0, 8, 17], 0
    for number, size in enumerate(sizes):
        (tmp_path / f"part{number}").write_bytes(bytes(range(first, first + size)))
        first += size
    (tmp_path.parent / "conf/dataset").mkdir(parents=True, exist_ok=True)
    (tmp_path.parent / "conf/dataset/table.yaml").write_text("_target_: tests.fakes.Table")
    mode = [
        word for word in request.node.callspec.params["opened"].split() if word.startswith("loader")
    ]
    words = ["dataset=table", f"dataset.path={tmp_path}", "sampler=shuffle", "sampler.tail=keep"]
    seen = []
    for rank in range(2):
        place = {"config_dir": tmp_path.parent / "conf", "rank": rank, "world_size": 2}
        with dlexp.batches([*words, *mode, "loader.batch_size=8"], **place) as batches:
            parts = list(batches)
        assert [len(part["id"]) for part in parts] == [8, 8, 8, 7]
        assert all(torch.equal(part["id"], part["value"].long()) for part in parts)
        seen += [i for part in parts for i in part["id"].tolist()]
    assert sorted(seen) == list(range(62))
