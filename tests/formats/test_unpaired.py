"""Masks, splits and stray pictures that only the names of files give away."""

import re
import shlex
import tarfile
from pathlib import Path

import pytest
from PIL import Image

from dlexp.formats.splits import mixed_splits
from dlexp.formats.unpaired import unpaired_masks
from tests.formats.test_doubts import count, opened, refusal

RECORDS = "dataset=records"
LAYOUTS = {
    "cityscapes": "leftImg8bit/train/ulm/ulm_#_leftImg8bit.png "
    "gtFine/train/ulm/ulm_#_gtFine_labelIds.png gtFine/train/ulm/ulm_#_gtFine_color.png",
    "camvid": "train/#.png trainannot/#.png val/v#.png valannot/v#.png",
    "camvid in colour": "train/#.png train_labels/#_L.png",
    "ade20k": "images/training/a_#.jpg annotations/training/a_#.png",
    "davis": "JPEGImages/480p/bear/#.jpg Annotations/480p/bear/#.png",
    "kvasir": "images/#.jpg masks/#.jpg",
    "pets": "images/pug_#.jpg annotations/trimaps/pug_#.png",
    "suffix": "a#.png a#_mask.png",
    "prefix": "image_#.png mask_#.png",
    "isic": "Training_Input/I_#.jpg Training_GroundTruth/I_#_segmentation.png",
}


def names(layout):
    return [name.replace("#", str(n)) for name in layout.split() for n in range(3)]


def write(layout, folder="d"):
    for name in names(layout):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(Path(folder, name))
    with tarfile.open("d.tar", "w") as tar:
        tar.add(folder, ".")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_are_refused_everywhere_with_advice_that_pairs_them(layout):
    write(LAYOUTS[layout])
    advice = set()
    for path, dataset in (
        ("d", "records"),
        ("d", "images"),
        ("d.tar", "records"),
        ("d.tar", "shards"),
    ):
        message = refusal(path, f"dataset={dataset}")
        advice.add(re.search(r"'dataset\.fields\.image.*:mask'", message)[0])
    (words,) = map(shlex.split, advice)
    photo, mask = LAYOUTS[layout].split()[:2]
    for word, name in zip(words, (photo, mask), strict=True):
        assert re.fullmatch(word.partition("=")[2].removesuffix(":mask").replace("*", ".+"), name)
    assert count("d", RECORDS, *words) == 3


def test_masks_that_no_name_pairs_can_be_left_out():
    write("a/images/a#.png a/masks/x#.png b/images/b#.png b/masks/y#.png")
    pattern = re.search(r"end dataset.path in (\S+)\. ", refusal("d", RECORDS))[1]
    assert count("d" + pattern, RECORDS) == 6


@pytest.mark.parametrize(
    "layout",
    [
        "mask/#.jpg no_mask/#.jpg",
        "mask/#.png no_mask/#.jpg",
        "mask/#.png face/#.png",
        "face/#.jpg face_mask/#.jpg",
        "images/with_mask/#.png images/without_mask/#.png",
        "with_mask/#_with_mask.jpg without_mask/#.jpg",
        "train_images/mask/#.jpg train_images/face/#.jpg test_images/face/#.jpg",
        "train/#.png mask/#.png cat/#.png",
        "label_0/img_#.png label_1/img_#.png",
        "alpha/#.png beta/#.png",
        "cat/#.jpg dog/#.png",
    ],
)
def test_classes_are_not_taken_for_masks(layout):
    assert unpaired_masks(names(layout), "images") == []


@pytest.mark.parametrize("dataset", [RECORDS, "dataset=shards"])
def test_splits_inside_a_tar_are_refused(dataset):
    write("train/#.jpg test/#.jpg")
    pattern = re.search(r"such as (/\S+)\. ", refusal("d.tar", dataset))[1]
    assert count("d" + pattern, RECORDS) == 3
    assert count("d.tar", dataset, "dataset.accept=splits") == 6


@pytest.mark.parametrize("joined", ["set", "Set", "data", "dataset", "images", "A"])
def test_a_split_may_be_joined_to_another_word(joined):
    (note,) = mixed_splits([f"train{joined}.jsonl", f"val{joined}.jsonl"])
    assert f"such as /train{joined}*." in note
    assert mixed_splits(["trainer.jsonl", "testament.jsonl", "values.jsonl"]) == []


@pytest.mark.parametrize("stray", ["dog/more/9.jpg", "cover.jpg"])
def test_a_picture_at_another_depth_is_named(stray):
    write("cat/#.jpg dog/#.jpg")
    Path("d", stray).parent.mkdir(exist_ok=True)
    Image.new("RGB", (8, 8)).save(Path("d", stray))
    assert stray in refusal("d", RECORDS, "dataset.fields.i=jpg", "dataset.fields.y=label")
    message = refusal("d", RECORDS)
    assert stray in message
    with opened("d" + re.search(r"dataset.path in (\S+)", message)[1], RECORDS) as batches:
        assert (len(batches), batches.classes) == (6, ["cat", "dog"])
    assert count("d", RECORDS, "dataset.accept=labels") == 7
