"""A state is refused for other data, and accepted for a faithful copy."""

import shutil
from collections import UserDict
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder

import dlexp
from tests.support import SMALL

SHUFFLED = ["sampler=shuffle", "loader.batch_size=2", "loader.workers=0"]


def state_of(*words, **options):
    with dlexp.batches([*SHUFFLED, *words], **options) as batches:
        list(islice(batches, 2))
        return batches.state_dict()


def load(state, *words, **options):
    with dlexp.batches([*SHUFFLED, *words], **options) as batches:
        batches.load_state_dict(state)


def write_images(root, shift):
    (root / "a").mkdir(parents=True)
    for n in range(12):
        Image.new("RGB", (8, 8), (n + shift * (n == 7),) * 3).save(root / f"a/{n}.bmp")
    (root / "list.txt").write_text("".join(f"a/{n}.bmp\n" for n in range(12)))


def write_lines(root, shift):
    root.mkdir()
    (root / "a.jsonl").write_text("".join(f'{{"n": {100 + n + shift}}}\n' for n in range(500)))


def write_tokens(root, shift):
    root.mkdir()
    np.arange(shift, shift + 50_000, dtype=np.uint16).tofile(root / "a.bin")


def write_parquet(root, shift):
    root.mkdir()
    values = [5 + shift if n == 13 else n % 10 for n in range(40)]  # the statistics stay the same
    table = pyarrow.table({"n": values})
    pyarrow.parquet.write_table(
        table, root / "a.parquet", 10, use_dictionary=False, compression=None
    )


FORMATS = {
    "images": (write_images, SMALL),
    "a file list": (write_images, ["dataset=files", "dataset.list=ROOT/list.txt"]),
    "records": (write_lines, ["dataset=records"]),
    "tokens": (write_tokens, ["dataset=tokens", "dataset.dtype=uint16", "dataset.seq_len=8"]),
    "parquet": (write_parquet, ["dataset=parquet"]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_other_content_under_the_same_names_and_sizes(name):
    write, words = FORMATS[name]

    def at(root):
        return [*(word.replace("ROOT", root) for word in words), f"dataset.path={root}"]

    write(Path("first"), 0)
    write(Path("other"), 1)
    shutil.copytree("first", "copy", copy_function=shutil.copyfile)
    state = state_of(*at("first"))
    load(state, *at("copy"), "loader=pipeline", "loader.batch_size=3")
    with pytest.raises(dlexp.UsageError, match="same names and sizes, and other content"):
        load(state, *at("other"))
    load(state, *at("other"), check_content=False)


def test_another_subset_is_refused_between_epochs_too():
    write_images(Path("data"), 0)
    words = [*SMALL, "dataset.path=data", "dataset.limit=4"]
    with pytest.raises(dlexp.UsageError, match="subset was first, and is now random"):
        load(state_of(*words), *words, "dataset.subset=random")


class Holder:
    """A user's Dataset with random samples, whose attributes are what the test gives it."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return np.random.default_rng().random()


def split(seed):
    return random_split(range(9000), [8000, 1000], torch.Generator().manual_seed(seed))[0]


def frame(first):
    import pandas

    return Holder(table=pandas.DataFrame({"n": range(first, first + 20)}))


def hugging_face(seed):
    import datasets

    return datasets.Dataset.from_dict({"n": range(40)}).train_test_split(10, seed=seed)["train"]


def array_file(first):
    np.save(path := f"{first}.npy", np.arange(first, first + 20))
    return Holder(path=path)


DATASETS = {
    "a random split": split,
    "one other index": lambda n: Subset(range(9000), [*range(4001), 5000 + n, *range(999)]),
    "a wrapped split": lambda n: Holder(inner=split(n)),
    "joined splits": lambda n: ConcatDataset([split(0), split(n)]),
    "a tensor": lambda n: torch.arange(n, n + 20),
    "tensors": lambda n: TensorDataset(torch.zeros(20, 3), torch.arange(n, n + 20)),
    "a list of dicts": lambda n: [{"text": f"line {row + n}"} for row in range(20)],
    "names": lambda n: Holder(files=[f"/data/{row + n}.jpg" for row in range(20)]),
    "a named split": lambda n: Holder(split=["train", "val"][n]),
    "a DataFrame": frame,
    "an array's file": array_file,
    "Hugging Face's": hugging_face,
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_that_holds_other_samples(name):
    state = state_of(dataset=DATASETS[name](0))
    load(state, dataset=DATASETS[name](0))
    with pytest.raises(dlexp.UsageError, match="of your Dataset"):
        load(state, dataset=DATASETS[name](1))


def test_a_dataset_of_files_may_move_but_not_change():
    def folder(root):
        return ImageFolder(Path(root).absolute(), lambda image: np.array(image))

    for root, shift in (("first", 0), ("moved", 0), ("other", 1)):
        write_images(Path(root), shift)
    state = state_of(dataset=folder("first"))
    load(state, dataset=folder("moved"))
    with pytest.raises(dlexp.UsageError, match=r"dataset\.samples of your Dataset"):
        load(state, dataset=folder("other"))


class Record:
    __slots__ = ("label",)

    def __init__(self, label):
        self.label = label


@pytest.mark.parametrize(
    "held",
    [
        lambda order: [Record(n) for n in order],
        lambda order: [Image.new("L", (2, 2), n) for n in order],
        lambda order: "".join(chr(97 + n) for n in order) * 50,
        lambda order: dict(enumerate(order)),
        lambda order: Record(list(order)),
        lambda order: UserDict(input_ids=list(order)),
    ],
    ids=["records", "pictures", "a corpus", "a dict", "a helper", "encodings"],
)
def test_samples_in_objects_of_the_users_own(held):
    state = state_of(dataset=Holder(items=held(range(20))))
    load(state, dataset=Holder(items=held(range(20))))
    with pytest.raises(dlexp.UsageError, match=r"dataset\.items"):
        load(state, dataset=Holder(items=held(range(19, -1, -1))))


def test_settings_caches_and_new_attributes_are_no_other_data():
    labels = list(range(20))
    state = state_of(dataset=Holder(labels=labels, size=128, root="/a", cache=[None] * 20))
    load(state, dataset=Holder(labels=labels, size=224, root="/b", cache=labels, more=labels))
