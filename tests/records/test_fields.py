"""Choosing fields, and what odd or bad records get."""

import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dlexp
from dlexp.contracts import Context, PlainScope, Task
from dlexp.datasets.records import Records
from dlexp.formats.parquet.pages import values_in
from dlexp.formats.parquet.thrift import parse_struct
from dlexp.storage.posix import Folder
from dlexp.tally import Tally
from dlexp.testing import check_dataset
from tests.records.support import PICTURES, flac, jpeg, mp4, rows, write_files, write_tar
from tests.support import experiment

QUIET = ["epochs=1", "loader=pipeline", "tracking.enabled=false", "dataset=records"]


def test_alternatives_renaming_and_gzip():
    write_tar(
        "a.tar",
        {"a.JPG": jpeg(0), "a.txt.gz": gzip.compress(b"x"), "b.png": jpeg(1), "b.txt": b"y"},
    )
    found = rows(
        "dataset.path=a.tar", "dataset.fields.image=jpg;png", "dataset.fields.c=txt;txt.gz"
    )
    assert [(row["c"], row["image"].shape[0], len(row)) for row in found] == [
        ("x", 3, 3),
        ("y", 3, 3),
    ]


def test_only_the_chosen_bytes_are_read():
    write_tar(
        "a.tar",
        {f"{n}.{e}": b"1" * size for n in range(5) for e, size in [("cls", 1), ("bin", 9000)]},
    )
    result = dlexp.run([*QUIET, "dataset.path=a.tar", "dataset.fields.n=cls"])
    assert result.epochs[0].bytes_read == 5 * (512 + 1)  # each with its header


def test_dots_in_a_folders_names():
    write_files("d", dict.fromkeys(("cat.0.txt", "cat.1.txt", "dog.0.txt", "v1.2.a.txt"), b"x"))
    assert [row.keys() for row in rows("dataset.path=d")] == [{"id", "txt"}] * 4


def test_data_in_which_no_sample_has_all_fields_is_refused_at_listing():
    write_files("d", {"a.txt": b"x", "b.cls": b"1"})
    with pytest.raises(dlexp.UsageError, match="has all of the fields cls, txt"):
        rows("dataset.path=d", "on_error=skip")


def keys_and_length(raw):
    if raw["txt"] == b"bad":
        raise ValueError("no good")
    return len(raw["txt"])


def test_own_decode_and_collate():
    write_files("d", {"a.txt": b"one", "b.txt": b"bad", "c.txt": b"three"})
    words = ["dataset=records", "dataset.path=d", "loader=pipeline"]
    words.append("dataset.decode._target_=tests.records.test_fields.keys_and_length")
    with dlexp.batches([*words, "on_error=skip"], collate_fn=tuple) as batches:
        assert [batch["data"] for batch in batches] == [(3, 5)]
    with (
        dlexp.batches(words) as batches,
        pytest.raises(dlexp.SampleError, match=r"b\.txt.*no good"),
    ):
        list(batches)


def two_views():
    from torchvision import transforms

    return [transforms.Compose([transforms.Resize((n, n)), transforms.ToTensor()]) for n in (4, 6)]


def test_views_and_normalising_on_the_device():
    write_files("d", {"a.jpg": jpeg(0)})
    with dlexp.batches(
        ["dataset=records", "dataset.path=d", "loader=pipeline"], transform=two_views()
    ) as b:
        assert [view.shape[-1] for view in next(iter(b))["jpg"]] == [4, 6]
    host, late = (rows("dataset.path=d", f"dataset.normalise={w}")[0] for w in ("host", "device"))
    torch.testing.assert_close(host["jpg"], late["jpg"])


def test_resampling_is_that_of_soxr():
    import soundfile
    import soxr

    Path("a.flac").write_bytes(flac(0))
    (row,) = rows("dataset.path=a.flac", "dataset.sample_rate=16000")
    expected = soxr.resample(soundfile.read("a.flac", dtype="float32")[0], 8000, 16000)
    assert np.array_equal(row["flac"], expected.T)


def test_what_is_made_up_for_is_said(caplog):
    write_files(
        "d", {"a.flac": flac(0), "b.flac": flac(1, 16000, 1), "a.mp4": mp4(0), "b.mp4": mp4(1)}
    )
    first, _ = rows("dataset.path=d", *PICTURES)
    assert torch.equal(first["mp4"][5], first["mp4"][15])
    assert all(
        text in caplog.text for text in ("mix sample rates", "silent ones", "too few frames")
    )


@pytest.mark.parametrize(
    ("named", "said"),
    [
        (
            {"a.txt": b"x", "b.cls": b"1", "b.txt": b"y"},
            "a in d.tar|a in the shard has no field cls",
        ),
        ({"a.txt": b"\xff"}, "txt of a in"),
        ({"a.jpg": b"no"}, "jpg of a in"),
        ({"a.flac": b"no"}, "flac of a in"),
        ({"a.mp4": b"ffconcat version 1.0\nfile b.mp4\n"}, "mp4 of a in"),
        ({"a.npy": b"no"}, "not a NumPy file"),
        ({"a.txt.gz": gzip.compress(bytes(3_000_000))}, "over dataset.max_file_mb"),
    ],
)
def test_a_bad_member_is_named(named, said):
    write_tar("d.tar", named)
    with pytest.raises(dlexp.SampleError, match=said):
        rows("dataset.path=d.tar", "dataset.max_file_mb=1")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("dataset.fields.a=jpg", "has no field jpg. It has: txt"),
        ("dataset.fields.a=txt:words", "unknown kind words"),
        ("dataset.fields.id=txt", "source_id"),
        ("dataset.fields.a=txt:tokens", "only with dataset.tokenizer"),
        ("dataset.tokenizer=t.json", "No field uses dataset.tokenizer"),
        ("dataset.format=tar", "No tar files"),
    ],
)
def test_a_bad_key_is_named(word, said):
    write_files("d", {"a.txt": b"x"})
    with pytest.raises(dlexp.UsageError, match=said):
        rows("dataset.path=d", word)


def plain_pages(values, version):
    options = {"compression": "none", "use_dictionary": False, "data_page_version": version}
    options |= {"write_page_index": True, "write_batch_size": 1, "data_page_size": 40}
    pq.write_table(pa.table({"v": pa.array(values, pa.binary())}), file := io.BytesIO(), **options)
    chunk = pq.read_metadata(file).row_group(0).column(0)
    return file.getvalue(), chunk.data_page_offset, chunk.total_compressed_size


@given(st.lists(st.binary(max_size=60), min_size=1), st.sampled_from(["1.0", "2.0"]), st.data())
@settings(max_examples=100)
def test_pages_hold_pyarrows_values_and_damage_is_a_value_error(values, version, data):
    file, start, size = plain_pages(values, version)
    pages = bytearray(file[start : start + size])
    assert [*map(bytes, values_in(pages, True))] == values
    pages[data.draw(st.integers(0, size - 1))] = data.draw(st.integers(0, 255))
    try:
        assert sum(map(len, values_in(pages, True))) < size
        parse_struct(data.draw(st.binary()))
    except ValueError:
        pass


@pytest.mark.slow
def test_released_datasets_point_here():
    write_tar("a.tar", {"a.jpg": jpeg(0), "a.cls": b"0", "a.txt": b"x"})
    words = ["epochs=1", "loader=pipeline", "tracking.enabled=false"]
    for more in (
        ["dataset=shards", "dataset.path=a.tar"],
        ["dataset=hf_images", "dataset.synthetic.samples=2"],
    ):
        result = dlexp.run([*words, *more])
        if "dataset=hf_images" in more:
            result = dlexp.run([*words, "dataset=parquet", f"dataset.path={result.data.location}"])
        assert any("dataset=records" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["captions", "hf_images", "text", "speech", "video", "tokens"])
def test_a_preset_keeps_the_contract(preset):
    size = "tokens=9000" if preset == "tokens" else "samples=3"
    words = [f"dataset={preset}", f"dataset.synthetic.{size}", "dataset.synthetic.count=2"]
    found = dlexp.run([*words, "epochs=1", "tracking.enabled=false"])
    check_dataset(experiment(*words, f"dataset.path={found.data.location}").dataset)


def test_lone_files_of_one_kind_are_one_field():
    write_files("d", {"a.jpg": jpeg(0), "b.png": jpeg(1)})
    assert [row.keys() for row in rows("dataset.path=d")] == [{"id", "image"}] * 2


def test_numbers_with_nulls_stay_a_list():
    pq.write_table(pa.table({"n": [1, None]}), "t.parquet")
    assert [row["n"] for row in rows("dataset.path=t.parquet")] == [1, None]


def test_a_tables_rows_decode_together():
    """Or the pipeline would decode each picture twice."""
    pq.write_table(pa.table({"n": [1, 2], "x": [0.5, 1.0]}), "t.parquet", 1)
    dataset, store, tasks = Records(), Folder("t.parquet"), [Task(0, 1), Task(1, 2)]
    source = dataset.open(dataset.index(store), Context(0, {}))
    data = [[store.read(read) for read in source.reads(task)] for task in tasks]
    assert source.decode_all(tasks, data, PlainScope(0, Tally(), 2))["n"] == [1, 2]
