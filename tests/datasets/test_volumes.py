import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.lib import format as npy

import dlexp
from dlexp.fields.npy import BadArray, view
from dlexp.storage.posix import Folder
from tests.support import whole_epoch

CUBE = np.arange(2 * 4 * 5 * 6, dtype=np.float32).reshape(2, 4, 5, 6)


def words(path, *more):
    return ["dataset=volumes", f"dataset.path={path}", "loader=pipeline", *more]


def saved(array, version=None):
    npy.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def pair(folder, stem, image=CUBE):
    np.save(folder / f"{stem}_x.npy", image)
    np.save(folder / f"{stem}_y.npy", image[:1].astype(np.uint8))


NUMBERS = arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes()


@given(
    arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
    st.integers(1, 60),
)
def test_any_array_is_seen_as_numpy_loads_it_and_a_cut_one_is_refused(array, order, version, cut):
    data = saved(np.asarray(array, order=order), version)
    np.testing.assert_array_equal(view(data, None, 1e9), np.load(io.BytesIO(data)), strict=True)
    with pytest.raises(BadArray):
        view(data[:-cut], None, 1e9)


@pytest.mark.parametrize("loader", ["pipeline", "torch"])
def test_odd_layouts_and_archives_give_the_values_of_numpy_load(tmp_path, loader):
    np.save(tmp_path / "a_x.npy", np.asfortranarray(CUBE))
    np.save(tmp_path / "b_x.npy", CUBE.astype(">f4"))
    np.save(tmp_path / "c_x.npy", CUBE.astype(np.float16))
    np.savez_compressed(tmp_path / "d_x.npz", anything=CUBE)
    with dlexp.batches(words(tmp_path, f"loader={loader}", "loader.workers=0")) as batches:
        found = list(batches)
    assert [batch.keys() for batch in found] == [{"id", "image"}] * 4
    assert all(np.array_equal(batch["image"][0], CUBE) for batch in found)
    assert [batch["image"].element_size() for batch in found] == [4, 4, 2, 4]


def test_pairs_match_by_stem_and_an_orphan_is_named(tmp_path):
    for number, stem in enumerate(["a", "a_x", "a_xb"]):  # sorted, their files interleave
        pair(tmp_path, stem, CUBE + number)
    found = whole_epoch(*words(tmp_path, "loader.batch_size=2"))
    assert (
        found["image"][:, 0, 0, 0, 0].tolist()
        == found["label"][:, 0, 0, 0, 0].tolist()
        == [0, 1, 2]
    )
    (tmp_path / "a_y.npy").rename(tmp_path / "z_y.npy")
    with pytest.raises(dlexp.UsageError, match=r"a_x\.npy has no a_y\.npy"):
        whole_epoch(*words(tmp_path))
    (tmp_path / "a_x.npy").unlink()
    with pytest.raises(dlexp.UsageError, match=r"z_y\.npy has no z_x\.npy"):
        whole_epoch(*words(tmp_path))


def test_other_patterns(tmp_path):
    for folder, value in (("images", 1), ("labels", 2)):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "a.npy", [value])
    np.savez(tmp_path / "both.npz", data=[1], seg=[2])
    for more in (
        "image_pattern=images/*.npy label_pattern=labels/*.npy",
        "image_pattern=*.npz label_pattern=*.npz image_key=data label_key=seg",
    ):
        found = whole_epoch(*words(tmp_path, *(f"dataset.{word}" for word in more.split())))
        assert (found["image"].tolist(), found["label"].tolist()) == ([[1]], [[2]])
    with pytest.raises(dlexp.SampleError, match="it holds data, seg"):
        whole_epoch(*words(tmp_path, "dataset.image_pattern=*.npz"))


def test_crops_pad_short_sides_and_keep_image_and_label_together(tmp_path):
    pair(tmp_path, "a")
    pair(tmp_path, "b", CUBE[:, :3])
    with pytest.raises(dlexp.UsageError, match=r"dataset\.crop"):
        whole_epoch(*words(tmp_path, "loader.batch_size=2"))
    centre = whole_epoch(*words(tmp_path, "loader.batch_size=2", "dataset.crop=[2,7,4]"))
    assert np.array_equal(
        centre["image"][0], np.pad(CUBE[:, 1:3, :, 1:5], [(0, 0), (0, 0), (1, 1), (0, 0)])
    )
    with dlexp.batches(words(tmp_path, "dataset.crop=2", "dataset.random_crop=true")) as batches:
        drawn = [batch for _ in range(6) for batch in batches]
        batches.set_epoch(0)
        assert next(iter(batches))["image"].equal(drawn[0]["image"])
    assert all(np.array_equal(batch["image"][:, :1], batch["label"]) for batch in drawn)
    assert len({int(batch["label"].min()) for batch in drawn}) > 5


def test_the_tensor_is_the_buffer_that_was_read_into(tmp_path, monkeypatch):
    np.save(tmp_path / "a_x.npy", np.ones((4, 64, 64, 16), np.float32))
    read, buffers = Folder.read, []

    def watched(self, what, into, tally):
        buffers.append(into)
        return read(self, what, into, tally)

    monkeypatch.setattr(Folder, "read", watched)
    with dlexp.batches(words(tmp_path)) as batches:
        (batch,) = batches
    assert np.shares_memory(batch["image"].numpy(), np.frombuffer(buffers[0], np.uint8))


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_objects_and_absurd_sizes_are_refused(tmp_path):
    huge = saved(CUBE).replace(b"(2, 4, 5, 6), }         ", b"(2000000000, 4, 5, 6), }")
    np.savez_compressed(archive := io.BytesIO(), np.zeros(10**6))
    for data, message in (
        (saved(np.array([Trap()])), "unpickles nothing"),
        (saved(np.array(["text"])), "a tensor cannot hold"),
        (huge, r"claims \[2000000000, 4, 5, 6\]"),
        (archive.getvalue(), "over dataset.max_array_mb"),
        (b"", "not a NumPy file"),
    ):
        (tmp_path / "a_x.npy").write_bytes(data)
        with pytest.raises(dlexp.SampleError, match=rf"a_x\.npy: .*{message}"):
            whole_epoch(*words(tmp_path, "dataset.max_array_mb=1"))
    with pytest.raises(FileNotFoundError):
        open("unpickled").close()


def test_channels_last_by_the_key_that_the_warning_names(tmp_path, caplog):
    image = np.arange(10**3 * 2, dtype=np.float32).reshape(10, 10, 10, 2)
    np.save(tmp_path / "a_x.npy", image)
    np.save(tmp_path / "a_y.npy", image)
    whole_epoch(*words(tmp_path, "dataset.crop=8"))
    assert "mostly padding" in caplog.text and "dataset.channels_last=true" in caplog.text
    np.save(tmp_path / "a_y.npy", image[..., 0])
    with pytest.raises(dlexp.SampleError, match=r"dataset\.channels_last=true"):
        whole_epoch(*words(tmp_path, "dataset.crop=8"))
    found = whole_epoch(*words(tmp_path, "dataset.crop=8", "dataset.channels_last=true"))
    assert np.array_equal(found["image"][0], image[1:9, 1:9, 1:9])
    assert np.array_equal(found["label"][0], image[1:9, 1:9, 1:9, 0])


@pytest.mark.parametrize("label", [3, [3]])
def test_one_class_number_as_the_label(tmp_path, label):
    for stem in "ab":
        np.save(tmp_path / f"{stem}_x.npy", CUBE)
        np.save(tmp_path / f"{stem}_y.npy", label)
    found = whole_epoch(*words(tmp_path, "dataset.crop=4", "loader.batch_size=2"))
    assert found["label"].tolist() == [label] * 2 and found["image"].shape == (2, 2, 4, 4, 4)


def test_an_array_unpacked_beside_its_archive_and_files_that_are_left_out(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", data=[0], seg=[0])
    np.save(tmp_path / "a.npy", [1])
    np.save(tmp_path / "a_seg.npy", [2])
    (tmp_path / "a.pkl").touch()
    patterns = ("dataset.image_pattern=*.npy", "dataset.label_pattern=*_seg.npy")
    found = whole_epoch(*words(tmp_path, *patterns))
    assert (found["image"].tolist(), found["label"].tolist()) == ([[1]], [[2]])
    assert "their place, such as a.npz" in caplog.text and "such as a.pkl" in caplog.text


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_no_archive_is_unpacked_beyond_its_claim(method):
    def archive(array, claim=None):
        with zipfile.ZipFile(file := io.BytesIO(), "w", method) as zipped:
            zipped.writestr("a.npy", saved(array))
            zipped.filelist[0].file_size = claim or zipped.filelist[0].file_size
        return file.getvalue()

    assert np.array_equal(view(archive(CUBE), None, 1e6), np.load(io.BytesIO(archive(CUBE)))["a"])
    liar = archive(np.zeros(40 << 20, np.uint8), 1000)
    tracemalloc.start()
    with pytest.raises(BadArray, match="damaged archive"):
        view(liar, None, 1e6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


def test_a_crop_is_held_to_the_limit(tmp_path):
    np.save(tmp_path / "a_x.npy", np.zeros((10**6, 0, 0, 0)))
    with pytest.raises(dlexp.SampleError, match=r"crop of a_x\.npy .* over dataset\.max_array_mb"):
        whole_epoch(*words(tmp_path, "dataset.crop=128"))
