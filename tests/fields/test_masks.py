"""Masks and depth maps keep their values, follow their picture, and are never guessed at."""

import io
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import dlexp
from tests.records.support import PICTURES, encoded, flat, jpeg, rows, same, write_files, write_tar
from tests.support import noise

CLASSES = np.random.default_rng(0).integers(0, 21, (16, 20))
BOTH = ["dataset.path=d", "dataset.fields.image=jpg"]


def saved(picture, format="PNG", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    return encoded(lambda file: picture.save(file, format, **options))


def with_palette(values):
    picture = Image.fromarray(values.astype(np.uint8))
    picture.putpalette([n * 37 % 256 for n in range(768)])
    return saved(picture)


def nearest(values):
    """The eval recipe of `PICTURES`, by Pillow."""
    picture = Image.fromarray(values.astype(np.float32))
    return np.asarray(picture.resize((15, 12), Image.Resampling.NEAREST).crop((4, 2, 12, 10)))


@pytest.mark.parametrize(
    ("kind", "values", "write", "dtype"),
    [
        ("mask", CLASSES, with_palette, torch.int64),
        ("mask", CLASSES > 9, saved, torch.int64),
        ("mask", CLASSES.astype(np.uint16) * 3000, saved, torch.int64),
        ("mask", CLASSES - 1, lambda v: encoded(lambda file: np.save(file, v)), torch.int64),
        ("depth", CLASSES.astype(np.uint16) * 3001, saved, torch.float32),
        ("depth", CLASSES.astype(np.float32) / 7, lambda v: saved(v, "TIFF"), torch.float32),
    ],
)
def test_the_stored_values_arrive(kind, values, write, dtype):
    write_files("d", {"a.jpg": jpeg(0), "a.x": write(values)})
    (row,) = rows(*BOTH, f"dataset.fields.x=x:{kind}", *PICTURES)
    assert row["x"].dtype == dtype and same(row["x"], nearest(values))


@pytest.mark.parametrize(
    "more", ["loader=torch loader.workers=0", "loader=pipeline loader.decoded_cache=memory"]
)
def test_a_mask_and_a_depth_map_of_half_size_follow_their_picture(more):
    """Each pixel of the picture holds its own position, and so do the mask and the depth map."""
    y, x = np.mgrid[:120, :160].astype(np.uint8)
    named = {"png": np.dstack([x, y, x]), "seg.png": np.dstack([x, y, x]), "d.png": x[::2, ::2]}
    write_files("d", {f"{n}.{end}": saved(own) for n in range(6) for end, own in named.items()})
    fields = [f"dataset.fields.{f}" for f in ("image=png", "m=seg.png:mask", "d=d.png:depth")]
    words = ["dataset=records", "dataset.path=d", "dataset.recipe=train", "dataset.dtype=uint8"]
    words += ["dataset.crop=64", "seed=1"]
    with dlexp.batches([*words, *fields, *more.split()]) as batches:
        found = flat(batches) + flat(batches)
    for row in found:
        assert (row["m"] - row["image"]).abs().max() <= 1
        assert (row["d"] - row["image"][0]).abs().max() <= 2
    assert {bool(row["d"][0, 0] < row["d"][0, -1]) for row in found} == {True, False}
    assert len({row["m"].numpy().tobytes() for row in found}) == 12


def test_a_mask_that_cannot_follow_is_refused():
    from torchvision import transforms

    write_files("d", {"a.jpg": jpeg(0), "a.png": with_palette(CLASSES.T)})
    with pytest.raises(dlexp.SampleError, match="16 x 20, and its picture is 20 x 16"):
        rows(*BOTH, "dataset.fields.m=png:mask")
    with pytest.raises(dlexp.UsageError, match=r"cannot follow.*dataset\.decode"):
        rows(*BOTH, "dataset.fields.m=png:mask", transform=transforms.ToTensor())


def advice(path):
    with pytest.raises(dlexp.UsageError, match=r"dataset\.accept=masks") as refusal:
        rows(f"dataset.path={path}")
    return shlex.split(re.search(r"('?dataset\.fields\..*)\. To train", str(refusal.value))[1])


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{}.jpg", "{}.seg.png"),
        ("{}.jpg", "{}.png"),
        ("v1.{}.jpg", "v1.{}.x.png"),
        ("{}.jpg", "{}_mask.png"),
        ("images/{}.jpg", "annotations/{}.png"),
    ],
)
def test_a_possible_mask_is_refused_with_advice_that_works(picture, mask):
    for n in range(3):
        for key, data in ((picture, jpeg(0)), (mask, with_palette(CLASSES))):
            Path("d", key).parent.mkdir(parents=True, exist_ok=True)
            Path("d", key.format(n)).write_bytes(data)
    found = rows("dataset.path=d", *advice("d"), *PICTURES)
    assert len(found) == 3
    assert all(any(same(value, nearest(CLASSES)) for value in row.values()) for row in found)
    assert rows("dataset.path=d", "dataset.accept=masks", *PICTURES)


def test_a_mask_in_a_table_is_turned_with_its_picture():
    import datasets

    (exif := Image.Exif())[274] = 6
    files = {"image": saved(noise(16, 20, 0), "JPEG", exif=exif), "target": with_palette(CLASSES)}
    features = datasets.Features(dict.fromkeys(files, datasets.Image()))
    columns = {name: [{"bytes": data, "path": None}] for name, data in files.items()}
    datasets.Dataset.from_dict(columns, features).to_parquet("a.parquet")
    (row,) = rows("dataset.path=a.parquet", *advice("a.parquet"), *PICTURES)
    assert same(row["target"], nearest(CLASSES))


def test_plain_photographs_need_no_key():
    photo = Image.open(io.BytesIO(jpeg(0)))
    colour, grey = saved(photo), saved(CLASSES.cumsum().reshape(16, 20).astype(np.uint8))
    write_tar("colour.tar", {"a.lr.png": colour, "a.gt.png": colour})
    write_tar("grey.tar", {"a.noisy.png": grey, "a.clean.png": grey})
    write_tar("alone.tar", {"a.png": with_palette(CLASSES)})
    write_tar("depth.tar", {"a.jpg": jpeg(0), "a.png": grey})
    for name in ("colour", "grey", "alone"):
        assert len(rows(f"dataset.path={name}.tar", *PICTURES)) == 1
    assert "dataset.fields.png=png:depth" in advice("depth.tar")
