import io
import os
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dlexp
from dlexp.cli import main
from dlexp.formats.tar.entries import read_entries
from tests.support import QUICK, SMALL, checked_ids, keys_of, numbered_path, whole_epoch


def tar(members, kind=tarfile.GNU_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=kind) as archive:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def read(path, *words):
    return whole_epoch("dataset=shards", f"dataset.path={path}", "loader=pipeline", *SMALL, *words)


def test_packed_shards_hold_the_folder_with_or_without_their_indexes(numbered, capsys):
    before = sorted(numbered.rglob("*"))
    assert main(["pack", str(numbered), "out", "--shard-mb", "0.008"]) == 0
    assert "dataset=shards dataset.path=out" in capsys.readouterr().out
    assert len(list(Path("out").glob("*.tar"))) > 3
    assert checked_ids(read("out", "loader.batch_size=7")) == list(range(50))
    for sidecar in Path("out").glob("*.json"):
        sidecar.write_text('{"size": 1, "members": []}')
    shuffled = checked_ids(read("out", "sampler=shuffle", "loader.decoded_cache=memory"))
    assert shuffled != sorted(shuffled) == list(range(50))
    for target, message in (("out", "already holds"), (f"{numbered}/shards", "inside the dataset")):
        assert main(["pack", str(numbered), target]) == 2
        assert message in capsys.readouterr().err
    assert sorted(numbered.rglob("*")) == before


def test_pack_shuffles_into_a_bucket_that_webdataset_reads(numbered, minio):
    there = ["storage=s3", "storage.client=boto3", *keys_of(minio.settings)]
    words = ["s3://bench/packed", "sampler=shuffle", "--shard-mb", "0.01", *there]
    assert main(["pack", str(numbered), *words]) == 0
    ours = read("s3://bench/packed", *there)
    numbers = ours["image"][:, 0, 0, 0].long() // 4
    assert numbers.tolist() != sorted(numbers.tolist()) == list(range(50))
    assert ours["label"].equal(numbers // 10)
    theirs = read("s3://bench/packed", *there, "loader=webdataset", "loader.workers=2")
    assert all(theirs[name][theirs["id"].argsort()].equal(ours[name]) for name in ours)


@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_other_peoples_shards_and_a_bad_member(numbered, loader):
    image, deep = numbered_path(numbered, 3).read_bytes(), "./é" + "/long" * 40
    members = [(f"{deep}/a.JPG", image), (f"{deep}/a.json", b"{}"), (f"{deep}/a.cls", b"7\n")]
    members += [("._b.jpg", b"x"), ("b.png", b"no image"), ("c.txt", b""), ("d.left.jpg", image)]
    Path("one.tar").write_bytes(tar(members, tarfile.PAX_FORMAT))
    with pytest.raises(dlexp.SampleError, match=r"b\.png in the shard"):
        read("one.tar", f"loader={loader}")
    found = read("one.tar", f"loader={loader}", "on_error=skip")
    assert (found["id"].tolist(), found["label"].tolist()) == ([0, 2], [7, -1])
    assert torch.unique(found["image"]).tolist() == [12]


@given(st.integers(0, 5000), st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT]))
def test_a_cut_shard_never_passes_for_a_shorter_one(size, kind):
    data = tar([(f"{n}.jpg", b"x" * 700) for n in range(3)], kind)[:size]
    try:
        assert len(read_entries(io.BytesIO(data), size)) == 3
    except tarfile.TarError:
        assert size < 5120


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.tar", b"<html>" * 200, r"a\.tar is no whole, uncompressed tar"),
        ("a.tar", tar([("a.jpg", b""), ("a.cls", b"3.0")]), "no class number"),
        ("a.tar.gz", b"", "Gunzip it"),
        ("a.tar", tar([("a.txt", b"")]), "No images in the 1"),
    ],
)
def test_bad_shards_are_named(name, data, message):
    os.mkdir("data")
    Path("data", name).write_bytes(data)
    with pytest.raises(dlexp.UsageError, match=message):
        read("data")


def test_bytes_are_counted_and_synthetic_shards_run():
    words = ["dataset=shards", "dataset.synthetic.count=2", "dataset.synthetic.images=9"]
    result = dlexp.run([*words, *QUICK, "loader=pipeline"])
    size = sum(path.stat().st_size for path in Path(result.data.location).glob("*.tar"))
    assert result.epochs[0].samples == 18 and 0.95 * size < result.epochs[0].bytes_read < size
