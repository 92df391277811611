"""What holds for all devices, and for those that are absent."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import dlexp
from dlexp.devices.auto import Auto
from dlexp.devices.moving import map_movable
from tests.support import whole_epoch

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    content: object


def test_tensors_are_found_at_any_depth_and_ids_stay():
    def batch(value):
        return {"id": one, "data": [{"a": Pair(value, "text")}, (Box(value), 3)]}

    one = torch.tensor(1)
    assert map_movable(batch(one), lambda tensor: tensor + 1) == batch(torch.tensor(2))


@pytest.mark.parametrize(("name", "cause"), [("cuda", "sees no GPU|without CUDA"), ("mps", "none")])
def test_an_absent_device_is_an_error_and_auto_says_what_it_took(
    monkeypatch, numbered, name, cause
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(dlexp.UsageError, match=f"device={name} .*({cause})"):
        dlexp.batches([f"dataset.path={numbered}", f"device={name}"])
    assert Auto().open().details == {"device": "cpu"}


def test_normalising_on_the_device_gives_the_same_images(numbered):
    words = [f"dataset.path={numbered}", "loader=pipeline", "dataset.decoder=pillow"]
    late = whole_epoch(*words, "dataset.normalise=device")
    torch.testing.assert_close(late, whole_epoch(*words))


def test_a_dict_of_a_users_own_class_keeps_its_class():
    class Fields(dict):
        @property
        def size(self):
            return self["size"]

    fields = Fields(size=torch.tensor(1))
    moved = map_movable({"data": fields}, lambda tensor: tensor + 1)["data"]
    assert (moved.size, fields.size) == (2, 1)


def test_a_packed_sequence_moves_as_torch_moves_it():
    packed = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    moved = map_movable({"data": [packed]}, lambda value: value.to("meta"))["data"][0]
    assert type(moved) is type(packed)
    assert [part.device for part in moved] == [part.device for part in packed.to("meta")]
