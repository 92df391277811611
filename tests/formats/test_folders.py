"""Folders whose names mislead give every sample, or a refusal whose advice works."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import dlexp
from dlexp.formats.splits import mixed_splits
from tests.records.support import PICTURES, noise, rows


def pictures(*keys):
    for n, key in enumerate(keys):
        Path("d", key).parent.mkdir(parents=True, exist_ok=True)
        noise(16, 16, n).save(f"d/{key}")


def captioned(*keys):
    pictures(*keys)
    Path("d/metadata.csv").write_text("file_name,text\n" + "".join(f"{k},of {k}\n" for k in keys))


def read(path, *words, **options):
    keys = [f"dataset.path={path}", "loader.workers=0", "loader.batch_size=1", *PICTURES]
    return rows(*keys, *words, **options)


def refusal(path):
    with pytest.raises(dlexp.UsageError) as caught:
        read(path)
    return str(caught.value)


def column(found, name):
    return [row[name] for row in found]


PHOTOS = [f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(2)]


@pytest.mark.parametrize("others", [[], ["dog/8.jpeg", "dog/9.webp"]])
def test_a_name_that_two_photographs_share_loses_no_picture(others):
    pictures(*PHOTOS, "cat/1.png", *others)
    assert column(read("d"), "label") == [0] * 3 + [1] * (2 + len(others))


def test_a_rare_mask_is_no_sample_and_costs_no_photograph():
    pictures(*PHOTOS, "dog/8.jpeg", "dog/9.webp")
    Image.new("P", (16, 16)).save("d/cat/1.png")
    assert column(read("d"), "label") == [0] * 2 + [1] * 4


def test_class_folders_in_which_all_names_are_shared_are_refused():
    pictures(*PHOTOS, *(key.replace("jpg", "png") for key in PHOTOS))
    message = refusal("d")
    assert "dataset=images" in message
    assert len(read("d", dataset="images")) == 8
    pairs = read("d", *re.findall(r"dataset\.fields\.\w+=\w+", message))
    assert pairs[0].keys() == {"id", "jpg", "png", "label"}
    assert column(pairs, "label") == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "keys",
    [
        ["test_1.jpg", "train_1.jpg", "train_2.jpg"],
        ["images/test_1.jpg", "images/train_1.jpg", "images/train_2.jpg"],
        ["test_set/1.jpg", "train/1.jpg", "train/2.jpg"],
    ],
)
def test_the_advised_pattern_keeps_the_captions(keys):
    captioned(*keys)
    path = "d" + re.search(r"such as (/\S+)\. ", refusal("d"))[1]
    assert column(read(path), "text") == [f"of {key}" for key in keys[1:]]
    assert column(read("d/**/*2.jpg"), "text") == [f"of {keys[2]}"]


def test_a_few_pictures_named_like_splits_are_no_splits():
    captioned("train.jpg", "test.jpg", "bus.jpg", "cat.jpg", "dog.jpg")
    assert len(read("d")) == 5


def test_a_folder_that_names_the_split_outweighs_names_of_topics():
    topics = ["human_eval.jsonl", "unit_test_gen.jsonl", "math.jsonl"]
    assert mixed_splits(topics, folder="d/train") == []
    assert mixed_splits([f"train/{name}" for name in topics], folder="d") == []
    assert mixed_splits(topics, folder="d")
    assert mixed_splits(["all_train.jsonl", "val.jsonl"], folder="d/train")
    assert mixed_splits(["test-0.jsonl", "val-0.jsonl"], folder="d/train")


def test_class_folders_of_files_without_endings():
    for name in ("rec.autos", "sci.med"):
        Path("d", name).mkdir(parents=True)
        Path("d", name, "51").write_text(f"on {name}")
    found = read("d", *shlex.split(re.search(r"set ('.*)\. Unless", refusal("d"))[1]))
    assert column(found, "text") == ["on rec.autos", "on sci.med"]
    assert column(found, "label") == [0, 1]
