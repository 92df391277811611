"""`seed` reaches a user's code, ranks draw apart, and the trainer's generators are left alone."""

import json
import random

import numpy as np
import pytest
import torch

import dlexp
from dlexp.seeding import global_states
from tests.datasets.test_custom import custom


def drawn(words, name, rank=0, trainer_seed=0):
    """An epoch's rows, for a trainer that seeds itself as trainers do."""
    random.seed(trainer_seed)
    np.random.seed(trainer_seed)
    torch.manual_seed(trainer_seed)
    before = global_states()
    with dlexp.batches(words, rank=rank, world_size=2) as batches:
        rows = torch.cat([batch[name] for batch in batches])
    assert global_states() == before
    return rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, f"loader.workers={n}") for name in ("Draws", "DrawStream") for n in (0, 1)),
        *(("Draws", f"loader=pipeline loader.workers={n}") for n in (0, 1)),
    ],
)
def test_a_dataset(name, mode):
    words = custom(name, *mode.split())
    ours = drawn(words, "data")
    assert ours.equal(drawn(words, "data", trainer_seed=5))
    assert (ours != drawn([*words, "seed=1"], "data")).all()
    other_rank = drawn(words, "data", rank=1)
    assert ours[:, :3].equal(other_rank[:, :3])  # a factory's random split must be the same
    assert (ours[:, 3:] != other_rank[:, 3:]).all()


def transforming(numbered, name, mode):
    transform = [f"dataset.transform._target_=tests.user_code.{name}"]
    words = [f"dataset.path={numbered}", "dataset.limit=16", "loader.batch_size=4", *mode.split()]
    return [*words, *transform, "dataset.transform._partial_=true", "dataset.decoder=pillow"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("drawing_transform", "loader.workers=0"),
        ("drawing_transform", "loader.workers=2"),
        ("drawing_transform", "loader=pipeline loader.workers=0"),
        ("torch_transform", "loader=pipeline loader.workers=3"),
        ("torch_transform", "loader=pipeline loader.workers=3 loader.decoded_cache=memory"),
        ("torch_transform", "loader=pipeline loader.workers=3 loader.processes=1"),
    ],
)
def test_a_transform(numbered, name, mode, caplog):
    words = transforming(numbered, name, mode)
    ours = drawn(words, "image")
    assert ours.equal(drawn(words, "image", trainer_seed=5))
    others = [drawn([*words, "seed=1"], "image"), drawn(words, "image", rank=1)]
    assert len(torch.cat([ours, *others])[:, 0].unique()) == 3 * 8
    assert not caplog.messages


@pytest.mark.slow
def test_a_run_seeds_the_factory_and_the_model_alike_on_all_ranks(tmp_path):
    def run(seed):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        step = ["step=custom", "step.factory._target_=tests.user_code.drawing_step"]
        words = custom("Draws", *step, f"step.factory.folder={folder}", "ranks=2", f"seed={seed}")
        assert dlexp.run(words).error is None
        return [json.loads((folder / f"{rank}.jsonl").read_text()) for rank in (0, 1)]

    (weights, in_step, data), (their_weights, in_their_step, their_data) = first = run(3)
    assert weights == their_weights and data[0][:3] == their_data[0][:3]
    assert in_step != in_their_step and data[0][3:] != their_data[0][3:]
    assert run(3) == first
    assert all(a != b for a, b in zip(run(4)[0], first[0], strict=True))
