"""Mappings and Python objects in place of strings."""

import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import dlexp
from tests.support import QUICK, python
from tests.user_code import Noisy

NOTEBOOK = """
import torch, dlexp
from dlexp.runtime import forking

SCALE = 3

class Mine:
    def __len__(self):
        return 24
    def __getitem__(self, n):
        return SCALE * n

objects = {"dataset": Mine(), "collate_fn": lambda samples: torch.tensor(samples) + 1}
config = {"loader": {"workers": 1, "batch_size": 8}, "epochs": 1, "tracking.enabled": False}
with dlexp.batches(config | {"loader.start_method": "spawn"}, **objects) as batches:
    assert [n for batch in batches for n in batch["data"].tolist()] == list(range(1, 72, 3))
result = dlexp.run(config, **objects)
assert (result.status, result.epochs[0].samples) == ("ok", 24), result.error
assert result.config["dataset"]["factory"]["name"] == "Mine"
quick = {"trial_s": 0.1, "budget_s": 0.1}
assert dlexp.explain(config | {"explain": quick}, **objects).verdict
assert dlexp.tune(config | {"tune": quick}, **objects).tuning
"""


@pytest.mark.slow
def test_what_a_notebook_defines_reaches_every_process():
    python(NOTEBOOK)


def test_a_transform_is_called_on_each_picture(numbered):
    config = {"dataset": {"path": numbered}, "loader": "pipeline", "loader.batch_size": 50}
    with dlexp.batches(config, transform=lambda image: torch.tensor(image.width)) as batches:
        assert next(iter(batches))["image"].tolist() == list(range(24, 74))


def test_text_in_a_mapping_stays_text(numbered):
    Path(odd := "a b,c=[d]'\"ü").symlink_to(numbered)
    with dlexp.batches({"dataset.path": odd}) as batches:
        assert batches.num_samples == 50


def test_a_stored_config_opens_again(numbered):
    result = dlexp.run([*QUICK, f"dataset.path={numbered}", "loader=pipeline", "sampler=shuffle"])
    with dlexp.batches(result.config) as batches:
        first = next(iter(batches))
    assert first["image"].shape == (8, 3, 8, 8)
    assert first["id"].tolist() != list(range(8))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"overrides": "loader=torch"}, "as a list"),
        ({"overrides": Noisy(3)}, "Pass objects as dataset="),
        ({"overrides": {"dataset.transform": abs}}, "takes plain data"),
        ({"overrides": ["dataset=parquet"], "dataset": Noisy(3)}, "leave dataset=parquet out"),
        ({"dataset": "imagenet"}, "use the overrides dataset=NAME"),
        ({"dataset": Noisy}, "the class Noisy itself"),
        ({"dataset": DataLoader(Noisy(3))}, r"Pass its \.dataset"),
        ({"dataset": Noisy(3), "transform": abs}, "applies its own"),
        ({"transform": "flip"}, "type str"),
        ({"collate_fn": 3}, "a list of samples"),
        ({"collate_fn": list}, "collate_fn"),
    ],
)
@pytest.mark.parametrize("function", ["batches", "run"])
def test_a_wrong_kind_gets_a_sentence(function, arguments, said):
    with pytest.raises(dlexp.UsageError, match=said):
        getattr(dlexp, function)(**arguments)


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(dlexp.UsageError, match="dataset= cannot be pickled"):
        dlexp.run(dataset=Noisy(3, log=threading.Lock()))
