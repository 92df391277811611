"""Layouts of published datasets give the intended samples, or a message whose advice works."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import dlexp
from dlexp.formats.splits import mixed_splits
from tests.formats.test_doubts import count, opened, put, refusal
from tests.records.support import jpeg, noise, write_files, write_tar

RECORDS = "dataset=records"


@pytest.mark.parametrize("name", ["cat.{}.jpg", "frame_jpg.rf.{}abc.jpg", "f{0}.rf.{0}abc.jpg"])
def test_a_tar_of_dotted_names_is_refused_and_the_advice_works(name):
    named = {name.format(n): jpeg(n) for n in range(3)}
    write_tar("d.tar", named)
    assert "first dot" in refusal("d.tar", RECORDS)
    write_files("d", named)
    assert count("d", RECORDS) == count("d.tar", "dataset=shards") == 3


@pytest.mark.parametrize(
    ("samples", "endings"), [(2, "0.txt 1.txt cls"), (3, "0.txt 1.txt"), (2, "v0.txt v1.txt")]
)
def test_numbered_fields_stay_fields(samples, endings):
    write_tar("d.tar", {f"s{n}.{end}": b"1" for n in range(samples) for end in endings.split()})
    assert count("d.tar", RECORDS) == samples


def write_pairs(second):
    for folder in ("d/img", "d/cls"):
        Path(folder).mkdir(parents=True)
    for n in range(3):
        noise(16, 16, n).save(f"d/img/{n}.jpg")
        second(noise(16, 16, n)).save(f"d/cls/{n}.png")


@pytest.mark.parametrize("dataset", [RECORDS, "dataset=images"])
@pytest.mark.parametrize("mode", ["P", "L", "I;16"])
def test_masks_under_any_name_are_found_by_their_content(dataset, mode):
    write_pairs(lambda _: Image.frombytes("L", (16, 16), bytes(range(4)) * 64).convert(mode))
    words = shlex.split(re.search(r"'dataset\.fields\.image.*:mask'", refusal("d", dataset))[0])
    assert count("d", RECORDS, *words) == 3


def test_photographs_as_png_are_a_class():
    write_pairs(lambda photo: photo)
    assert count("d", RECORDS) == 6


def test_any_name_in_the_place_of_a_split_is_a_split():
    put(*(f"d/{name}-00000-of-00001.parquet" for name in ("train", "validated", "other")))
    assert count("d" + re.search(r"such as (/\S+)\. ", refusal("d", RECORDS))[1], RECORDS) == 1
    assert count("d", RECORDS, "dataset.accept=splits") == 3
    assert mixed_splits([f"imdb-{name}.tfrecord-0-of-1" for name in ("train", "unsupervised")])
    for names in ("en de", "train train_extra", "human_eval math", "a/train b/part"):
        assert mixed_splits([f"{name}-0-of-1.parquet" for name in names.split()]) == []


def test_text_beside_the_class_folders_gets_a_note(caplog):
    put("d/neg/0.txt", "d/neg/1.txt", "d/pos/0.txt", "d/urls.txt")
    assert count("d", RECORDS, "dataset.format=folder") == 4 and "urls.txt" in caplog.text
    pattern = re.search(r"end dataset.path in (\S+)\.", caplog.text)[1]
    assert count("d" + pattern, RECORDS, "dataset.format=folder") == 3


def test_side_files_are_not_taken_for_the_data():
    batches = {f"data_batch_{n}": bytes(1000) for n in range(3)}
    write_files("d", batches | {"batches.meta": b"x", "readme.html": b"<meta>"})
    assert "Nearly all bytes" in refusal("d", RECORDS)
    assert count("d", RECORDS, "dataset.fields.meta=meta") == 1
    assert count("d", RECORDS, "dataset.fields.data=*:bytes") == 4


@pytest.mark.parametrize("path", ["d", "d/a.txt"])
def test_a_lone_text_of_many_lines_is_refused(path):
    write_files("d", {"a.txt": b"hello world\n" * 200})
    assert "many lines" in refusal(path, RECORDS)
    assert count(path, RECORDS, "dataset.format=folder") == 1


def test_samples_without_their_partner_are_counted_at_listing(caplog):
    put("d/Photos/0.png", "d/Photos/1.png", "d/Photos/2.png", "d/Labels/0.txt")
    words = RECORDS, "dataset.fields.image=Photos/*.png", "dataset.fields.y=Labels/*.txt"
    with opened("d", *words) as batches:
        assert "2 of 3 samples lack the field y: there is no Labels/1.txt" in caplog.text
        with pytest.raises(dlexp.SampleError, match=r"no field Labels/\*\.txt\. Add the missing"):
            list(batches)
