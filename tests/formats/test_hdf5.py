"""HDF5 files give what h5py gives, however their arrays are stored."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import dlexp
from tests.records.support import PICTURES, jpeg, rows, write_files

COUNT = 11


@pytest.mark.parametrize("file_options", [{}, {"userblock_size": 512, "libver": "latest"}])
def test_every_way_of_storing_gives_h5pys_values(file_options):
    rng = np.random.default_rng(0)
    cube = rng.integers(0, 50, (COUNT, 5, 7))
    packed = {"compression": "gzip", "shuffle": True, "fletcher32": True}
    with h5py.File("a.h5", "w", **file_options) as file:
        for n, dtype in enumerate(["<f4", ">i2", "u1", "<f2", "?", ">f8", "<c8"]):
            data = cube.astype(dtype)
            file[f"plain/{n}"], file[f"numbers{n}"] = data, data[:, 0, 0]
            file.create_dataset(f"gzip{n}", data=data, chunks=(4, 2, 3), **packed)
            file.create_dataset(f"lzf{n}", data=data, chunks=(1, 5, 7), compression="lzf")
        file.create_dataset("sparse", (COUNT, 4), "i4", chunks=(2, 2), fillvalue=-3)[5, 3] = 9
        file.create_dataset("unwritten", (COUNT, 2), "f4", fillvalue=1.5)
        words = ["", *(f"wörd {n} " * n for n in range(1, COUNT))]
        file["words"], file["fixed"] = words, np.array([word.encode() for word in words])
        file.create_dataset("packed_words", data=words, chunks=(3,), compression="gzip")
        ragged = file.create_dataset("ragged", (COUNT,), h5py.vlen_dtype("i4"))
        for n in range(COUNT):
            ragged[n] = np.arange(n * 300)
    found = rows("dataset.path=a.h5", "loader.batch_size=3")
    with h5py.File("a.h5") as file:
        assert (len(found), len(found[0])) == (COUNT, 35)
        for n, row in enumerate(found):
            for name in row.keys() - {"id"}:
                if isinstance(theirs := file[name][n], bytes):
                    assert row[name] == theirs.decode(), name
                else:
                    native = theirs.astype(theirs.dtype.newbyteorder("="))
                    np.testing.assert_array_equal(row[name].numpy(), native, name, strict=True)


def test_pictures_as_files_and_as_arrays():
    from PIL import Image

    write_files("d", {f"{n}.jpg": jpeg(0) for n in range(2)})
    with h5py.File("a.h5", "w") as file:
        file["pixels"] = [np.asarray(Image.open("d/0.jpg"))] * 2
        files = file.create_dataset("files", (2,), h5py.vlen_dtype("u1"))
        files[0] = files[1] = np.frombuffer(jpeg(0), np.uint8)
    fields = ["dataset.fields.a=pixels:image", "dataset.fields.b=files:image"]
    ours, loose = rows("dataset.path=a.h5", *fields, *PICTURES), rows("dataset.path=d", *PICTURES)
    assert all(torch.equal(row[name], loose[0]["jpg"]) for row in ours for name in "ab")


def test_volumes_share_their_crop():
    scans = np.arange(3 * 216).reshape(3, 6, 6, 6)
    with h5py.File("a.h5", "w") as file:
        file["scan"], file["mask"] = scans, -scans
    words = [
        "dataset.fields.x=scan:volume",
        "dataset.fields.y=mask:volume",
        "dataset.volume_crop=2",
    ]
    found = rows("dataset.path=a.h5", *words, "dataset.random_crop=true", dataset="hdf5")
    assert [row["x"].shape for row in found] == [(2, 2, 2)] * 3
    assert all(torch.equal(row["x"], -row["y"]) for row in found)


def test_a_damaged_chunk_is_named_with_its_offset():
    with h5py.File("a.h5", "w") as file:
        array = file.create_dataset("x", data=np.arange(12), chunks=(4,), fletcher32=True)
        offset = array.id.get_chunk_info(1).byte_offset
    with Path("a.h5").open("r+b") as file:
        file.seek(offset)
        file.write(b"\x63")
    with pytest.raises(dlexp.SampleError, match=f"x of row 4 of the file: .* offset {offset} "):
        rows("dataset.path=a.h5")
    assert [row["x"] for row in rows("dataset.path=a.h5", "on_error=skip")] == [
        0,
        1,
        2,
        3,
        8,
        9,
        10,
        11,
    ]


def test_what_cannot_be_read_is_refused_by_name():
    with h5py.File("a.h5", "w") as file:
        file["train"], file["test"] = np.arange(5), np.arange(2)
        file.create_dataset("scaled", data=np.arange(5), scaleoffset=0)
    with pytest.raises(dlexp.UsageError, match="test has 2, train has 5"):
        rows("dataset.path=a.h5")
    with pytest.raises(dlexp.UsageError, match=r"filter scaleoffset.*h5repack"):
        rows("dataset.path=a.h5", "dataset.fields.x=scaled")
    Path("a.h5").write_bytes(Path("a.h5").read_bytes()[:-9])
    with pytest.raises(dlexp.UsageError, match=r"Cannot read .*a\.h5.*truncated"):
        rows("dataset.path=a.h5")


def test_files_that_a_field_names_by_their_ending_stay_samples_of_a_folder():
    write_files("d", {"a.h5": b"one", "b.h5": b"two"})
    assert [row["x"] for row in rows("dataset.path=d", "dataset.fields.x=h5")] == [b"one", b"two"]
