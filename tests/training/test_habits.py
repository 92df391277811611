"""What training scripts do with a loader, beside one plain loop."""

import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dlexp
from tests.support import SMALL, python
from tests.user_code import Noisy, Stream

SHUFFLED = ["sampler=shuffle", "loader.batch_size=4", "loader.workers=0"]


def opened(*words, rows=20, **options):
    return dlexp.batches([*SHUFFLED, *words], dataset=Noisy(rows), **options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.fixture
def epochs():
    with opened() as batches:
        return [ids(batches) for _ in range(12)]


def test_a_peek_shows_the_batch_that_is_due_and_changes_no_state(epochs):
    with opened() as batches:
        list(islice(batches, 2))
        batches.load_state_dict(state := batches.state_dict())
        peeked = next(iter(batches))
        assert peeked["id"].tolist() == epochs[0][2]
        assert (batches.epoch, batches.state_dict()) == (0, state)
        assert ids(batches) == epochs[0][2:]


def test_a_pickled_copy_goes_on_where_the_original_would(epochs):
    with opened() as batches:
        list(batches)
        with pickle.loads(pickle.dumps(batches)) as copy:
            assert ids(copy) == epochs[1]
        list(islice(batches, 2))
        batches.load_state_dict(batches.state_dict())
        with pickle.loads(pickle.dumps(batches)) as copy:
            assert ids(copy) == epochs[1][2:]
        assert ids(batches) == epochs[1][2:]


def test_a_loop_that_takes_only_an_epochs_last_batch_has_ended_that_epoch(epochs):
    with opened() as batches:
        list(islice(batches, 4))
        batches.load_state_dict(batches.state_dict())
        for _ in enumerate(batches):
            break
        next(enumerate(batches))
        assert ids(islice(batches, 1)) == epochs[0][4:]
        assert ids(batches) == epochs[1]
    with opened(steps_per_epoch=1) as batches:
        assert [ids(islice(batches, 1)) for _ in range(3)] == [one[:1] for one in epochs[:3]]


def test_scripts_find_the_length_and_classes_of_the_dataset(numbered):
    with opened() as own, dlexp.batches([f"dataset.path={numbered}", "loader.workers=0"]) as images:
        assert isinstance(own.dataset, Noisy)
        assert (len(images.dataset), images.dataset.classes) == (50, images.classes)


def test_training_on_peeks_gets_new_batches_and_resumes(epochs):
    with opened() as batches:
        seen = [next(iter(batches)) for _ in range(8)]
        state = batches.state_dict()
    with opened() as batches:
        batches.load_state_dict(state)
        seen += [next(iter(batches)) for _ in range(4)]
    assert ids(seen) == [epoch[0] for epoch in epochs]


def test_a_loop_that_always_breaks_at_once_moves_on(epochs):
    with opened() as batches:
        seen = [batch for _ in range(8) for batch in islice(batches, 1)]
    assert ids(seen[4:]) == [epoch[0] for epoch in epochs[:4]]


def test_a_pass_that_is_left_early_is_an_epoch_and_says_so(epochs, caplog):
    with opened() as batches:
        assert [ids(islice(batches, 2)) for _ in range(3)] == [one[:2] for one in epochs[:3]]
    assert ["left after 2 of 5" in text for text in caplog.messages] == [True]


def test_the_epoch_in_a_loop_is_that_of_the_next_pass():
    with opened() as batches:
        assert [batches.epoch for _ in batches] == [1] * 5


def test_set_epoch_after_a_longer_look_keeps_a_restored_position(epochs):
    with opened() as batches:
        list(islice(batches, 2))
        batches.load_state_dict(batches.state_dict())
        list(islice(batches, 2))
        batches.set_epoch(0)
        assert ids(batches) == epochs[0][2:]
        batches.set_epoch(0)
        assert ids(batches) == epochs[0]


def test_a_whole_pass_within_a_loop_leaves_that_loop_whole(epochs):
    with opened() as batches:
        outer = []
        for batch in batches:
            outer.append(batch)
            if len(outer) == 2:
                assert ids(batches) == epochs[1]
        assert (ids(outer), ids(batches)) == (epochs[0], epochs[1])


def test_a_pass_that_cannot_be_taken_up_again_says_so():
    with dlexp.batches(SHUFFLED[1:], dataset=Stream()) as batches:
        outer = iter(batches)
        next(outer), next(iter(batches))
        with pytest.raises(dlexp.DlexpError, match="A newer pass has ended this one"):
            next(outer)


def test_steps_per_epoch_ends_each_epoch(epochs, caplog):
    with opened(steps_per_epoch=3) as batches:
        assert (len(batches), batches.num_samples, len(batches.sampler)) == (3, 12, 12)
        assert ids(islice(batches, 3)) == epochs[0][:3]  # a trainer asks for no more than len()
        batches.load_state_dict(batches.state_dict())
        assert [ids(batches), ids(batches)] == [epochs[1][:3], epochs[2][:3]]
    with opened(steps_per_epoch=9) as batches:
        assert (len(batches), ids(batches)) == (5, epochs[0])
    with dlexp.batches(SHUFFLED[1:], dataset=Stream(), steps_per_epoch=2) as batches:
        assert (len(batches), len(ids(batches))) == (2, 2)
    assert not caplog.messages
    with opened("sampler=sequential", steps_per_epoch=2) as batches:
        ids(batches)
    assert "the same 8 of the 20 samples" in caplog.text


@pytest.mark.parametrize("steps", [0, -1, 2.5, "3"])
def test_steps_per_epoch_is_a_count(steps):
    with pytest.raises(dlexp.UsageError, match="steps_per_epoch is a whole number"):
        opened(steps_per_epoch=steps)


def test_a_dataset_that_grows_between_epochs_is_followed_and_resumes():
    def train(epochs, state, steps=None):
        dataset, seen = list(range(8)), []
        with dlexp.batches(SHUFFLED, dataset=dataset) as batches:
            batches.load_state_dict(state)
            for epoch in range(batches.epoch, epochs):
                dataset[:] = range(8 + 4 * epoch)
                assert len(batches) == 2 + epoch
                seen += ids(islice(batches, steps if epoch == epochs - 1 else None))
            return seen, batches.state_dict()

    whole, _ = train(3, {})
    assert sorted(n for batch in whole[5:] for n in batch) == list(range(16))
    start, state = train(2, {}, steps=2)
    assert start + train(3, state)[0] == whole
    with dlexp.batches(SHUFFLED, dataset=list(range(8))) as batches:
        batches.load_state_dict(state)
        with pytest.raises(dlexp.UsageError, match="number of samples was 12"):
            ids(batches)


@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_a_skipped_sample_is_told_with_its_batch(loader, caplog):
    Path("data/a").mkdir(parents=True)
    for n in range(40):
        Image.fromarray(np.full((8, 8), n, np.uint8)).save(f"data/a/{n:02}.png")
    Path("data/a/01.png").write_bytes(b"no picture")
    words = [*SMALL, "dataset.path=data", "on_error=skip", "loader.batch_size=2"]
    with dlexp.batches([*words, f"loader={loader}", "loader.workers=1"]) as batches:
        running = iter(batches)
        next(running)
        assert "01.png" in caplog.text
        assert [sample for sample, _ in batches.skipped] == [1]


OPEN_AT_EXIT = """
import sys, numpy, torch, dlexp
sys.stderr = sys.stdout
numpy.arange(4001, dtype="uint16").tofile("a.bin")
def forever(batches):
    while True:
        yield from batches
tokens = ["dataset=tokens", "dataset.path=a.bin", "dataset.dtype=uint16", "dataset.seq_len=8"]
streams = [
    forever(dlexp.batches([f"loader={loader}", "loader.batch_size=2", *words], **objects))
    for loader in ("torch", "pipeline")
    for words, objects in ((tokens, {}), ([], {"dataset": torch.arange(99)}))
]
optimizer = torch.optim.AdamW([torch.zeros(1)])
for stream in streams * 2:
    next(stream)
"""


@pytest.mark.slow
def test_a_program_may_end_in_mid_pass():
    assert python(OPEN_AT_EXIT) == ""
