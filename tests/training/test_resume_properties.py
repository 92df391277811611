"""Stop anywhere, change workers and ranks, and get the rest of the epoch exactly once."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import islice

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dlexp import given as objects
from dlexp.config.jobs import single
from dlexp.training import Batches
from dlexp.training.placement import Place
from tests.support import numbered_path, write_numbered, write_table
from tests.user_code import Noisy

ROWS = 47
BAD = {"images": {3, *range(8, 17), 46}, "own": {3, *range(8, 17), 46}, "table": {*range(14, 21)}}
BAD["shards"] = set()
IMAGES = ["dataset.recipe=train", "dataset.dtype=uint8", "dataset.crop=4"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """For each kind of data, without and with bad samples: the experiment that reads it."""
    from dlexp.formats.folder.images import index_images
    from dlexp.formats.tar.packing import pack
    from tests.support import noise, open_store

    root = tmp_path_factory.mktemp("resuming")
    for name in ("images-False", "images-True"):
        write_numbered(root / name, ROWS)
        for sample in range(ROWS):
            noise(16, 12, sample).save(path := numbered_path(root / name, sample))
            if name.endswith("True") and sample in BAD["images"]:
                path.write_bytes(b"")
    write_table(root / "table-False", ROWS, 7)
    write_table(root / "table-True", ROWS, 7, bad_group=2)
    source = open_store(path=str(root / "images-False"))
    for name in ("shards-False", "shards-True"):
        target = open_store(path=str(root / name))
        pack(source, index_images(source), list(range(ROWS)), target, 9000, lambda *done: None)

    @cache
    def built(kind, skips, loader, sampler):
        words = {
            "images": IMAGES,
            "shards": ["dataset=shards", *IMAGES],
            "table": ["dataset=parquet"],
            "own": ["dataset=custom", "dataset.factory._target_=dlexp.given.dataset"],
        }[kind]
        more = (
            "dataset.factory.name=Noisy" if kind == "own" else f"dataset.path={root}/{kind}-{skips}"
        )
        words = [*words, more, f"loader={loader}", f"sampler={sampler}", "loader.workers=1"]
        return (
            single([*words, "on_error=skip"][: len(words) + skips], None, "config")
            .jobs[0]
            .experiment
        )

    return built


@dataclass(frozen=True)
class Case:
    kind: str
    skips: bool
    sampler: str
    window: int
    tail: str
    drop_last: bool
    lanes: int | None

    def open(self, data, rank, world, batch_size, workers, steps_per_epoch=None):
        loader = "torch" if workers == 0 else "pipeline"
        base = data(self.kind, self.skips, loader, self.sampler)
        sampler = {"tail": self.tail, "elastic": bool(self.lanes), "lanes": self.lanes or 8}
        sampler |= {"window": self.window} if self.sampler == "shuffle" else {}
        sizes = {"batch_size": batch_size, "workers": workers, "drop_last": self.drop_last}
        parts = {
            "sampler": base.sampler.model_copy(update=sampler),
            "loader": base.loader.model_copy(update=sizes),
            "dataset": base.dataset.model_copy(update={"thread_safe": True}),
        }
        with objects.offered({"dataset": Noisy(ROWS, self.bad)}):
            experiment, place = base.model_copy(update=parts), Place(rank, world)
            return Batches(lambda ranks: experiment, lambda: place, steps_per_epoch)

    @property
    def bad(self):
        return BAD[self.kind] if self.skips else set()


def rows_of(batch, padding):
    """Each row as (id, value, whether it is a repeat)."""
    values = batch["image"] if "image" in batch else batch.get("data")
    values = batch["columns"]["n"] if values is None else values
    values = [value.numpy().tobytes() for value in values]
    return list(zip(batch["id"].tolist(), values, padding.tolist(), strict=True))


def run(case, data, world, batch_size, workers, states, steps=None):
    """Each rank's batches in epoch 1, from a state on and for some steps, and its state then."""
    found, after = [], []
    for rank in range(world):
        with case.open(data, rank, world, batch_size, workers) as batches:
            whole = len(batches)
            if states:
                batches.load_state_dict(json.loads(json.dumps(states[rank % len(states)])))
            batches.set_epoch(1)
            assert len(batches) == whole
            found.append([rows_of(batch, batches.padding) for batch in islice(batches, steps)])
            after.append(batches.state_dict())
    return found, after


def cases(**fixed):
    drawn = {
        "kind": st.sampled_from(["images", "shards", "table", "own"]),
        "skips": st.booleans(),
        "sampler": st.sampled_from(["shuffle", "shuffle", "sequential"]),
        "window": st.sampled_from([0, 5, 12, 100]),
        "tail": st.sampled_from(["keep", "drop", "pad"]),
        "drop_last": st.booleans(),
        "lanes": st.sampled_from([None, None, 1, 3, 4]),
    }
    return st.builds(Case, **drawn | fixed)


WORKERS = st.integers(0, 3)
STOPS = st.sampled_from([0, 1, 2, 3, 5, 60])


@pytest.mark.slow
@settings(max_examples=60)
@given(
    cases(),
    st.integers(1, 3),
    st.integers(1, 6),
    st.lists(st.tuples(STOPS, WORKERS), min_size=1, max_size=2),
)
def test_the_same_ranks_get_the_very_batches(data, case, world, batch_size, stops):
    whole, _ = run(case, data, world, batch_size, 2, None)
    pieces, states = [[] for _ in range(world)], None
    for steps, workers in [*stops, (None, 1)]:
        found, states = run(case, data, world, batch_size, workers, states, steps)
        for rank in range(world):
            pieces[rank] += found[rank]
        if case.tail != "keep":
            assert all(state == states[0] for state in states)
    assert pieces == whole


@pytest.mark.slow
@settings(max_examples=60)
@given(
    cases(),
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(1, 5), WORKERS, STOPS), min_size=2, max_size=3
    ),
)
def test_other_ranks_get_the_rest_once(data, case, legs):
    # Ranks that lose whole batches under tail=keep fall out of step, and have no common state.
    assume(not (case.bad and case.tail == "keep" and not case.lanes))
    reference, _ = run(
        Case(**vars(case) | {"tail": "keep", "drop_last": False}), data, 1, 4, 1, None
    )
    values = {sample: value for batch in reference[0] for sample, value, _ in batch}
    assert values.keys() == set(range(ROWS)) - case.bad
    seen, states = Counter(), None
    for number, (world, batch_size, workers, steps) in enumerate(legs, 1):
        steps = None if number == len(legs) else steps
        found, states = run(case, data, world, batch_size, workers, states and states[:1], steps)
        if case.tail != "keep":
            assert len({len(batches) for batches in found}) == 1
        for sample, value, repeat in (row for rank in found for batch in rank for row in batch):
            assert value == values[sample] or case.kind == "own"  # which draws for each batch
            seen[sample] += not repeat
    assert set(seen.values()) <= {0, 1}
    may_drop = max(
        (world - 1) * (case.tail == "drop") + world * batch_size * case.drop_last
        for world, batch_size, *_ in legs
    )
    assert len(values) - seen.total() <= may_drop


@pytest.mark.slow
@settings(max_examples=30)
@given(
    cases(lanes=st.sampled_from([1, 3, 4, 8]), tail=st.just("pad")),
    st.lists(st.sampled_from([1, 2, 3, 6]), min_size=2, max_size=2),
    STOPS,
)
def test_elastic_global_batches_do_not_depend_on_the_ranks(data, case, worlds, steps):
    alike = 1 if case.kind == "own" else 2  # which draws for each rank's batch

    def global_batches(ranks):
        return [
            sorted(row[:alike] for batch in step for row in batch if not row[2])
            for step in zip(*ranks, strict=True)
        ]

    alone, _ = run(case, data, 1, 6, 1, None)
    first, states = run(case, data, worlds[0], 6 // worlds[0], 2, None, steps)
    rest, _ = run(case, data, worlds[1], 6 // worlds[1], 1, states[:1])
    assert global_batches(first) + global_batches(rest) == global_batches(alone)


def peek_with_next(batches):
    next(iter(batches))


def peek_with_break(batches):
    for _ in batches:
        break


def peek_and_keep(batches):
    iterator = iter(batches)
    next(iterator)
    return iterator


PEEKS = st.lists(st.sampled_from([peek_with_next, peek_with_break, peek_and_keep]), max_size=2)
EPOCHS = 3


@dataclass(frozen=True)
class Life:
    """One process of a job, from its start until it is pre-empted."""

    workers: int
    before_loading: list
    after_loading: list
    calls_set_epoch: bool
    peeks_at: dict
    """How it peeks from within its loop, by the step."""
    steps: int
    saves: str

    def live(self, batches, state, steps, seen):
        """Train for `steps`, and return the state that is saved then."""
        kept = [peek(batches) for peek in self.before_loading]
        batches.load_state_dict(json.loads(json.dumps(state)))
        kept += [peek(batches) for peek in self.after_loading]
        step = 0
        for epoch in range(batches.epoch, EPOCHS):
            if self.calls_set_epoch:
                batches.set_epoch(epoch)
            for batch in batches:
                seen.append((epoch, rows_of(batch, batches.padding)))
                step += 1
                if step in self.peeks_at:
                    self.peeks_at[step](batches)
                if step == steps:
                    if self.saves == "in the loop":
                        return batches.state_dict()
                    break
            if step == steps:
                break
        if self.saves == "after a peek" and batches.epoch < EPOCHS:
            peek_with_next(batches)
        return batches.state_dict()


LIVES = st.builds(
    Life,
    workers=WORKERS,
    before_loading=PEEKS,
    after_loading=PEEKS,
    calls_set_epoch=st.booleans(),
    peeks_at=st.dictionaries(
        st.integers(1, 8), st.sampled_from([peek_with_next, peek_with_break]), max_size=3
    ),
    steps=st.integers(1, 8),
    saves=st.sampled_from(["in the loop", "after the break", "after a peek"]),
)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    cases(),
    st.integers(1, 2),
    st.sampled_from([None, 1, 2, 99]),
    st.lists(LIVES, min_size=1, max_size=4),
)
def test_no_habit_changes_the_batches(data, case, world, steps_per_epoch, lives):
    def opened(workers):
        return case.open(data, world - 1, world, 6, workers, steps_per_epoch)

    whole = []
    with opened(1) as batches:
        for epoch in range(EPOCHS):
            whole += [(epoch, rows_of(batch, batches.padding)) for batch in batches]
    seen, state = [], {}
    for number, life in enumerate(lives, 1):
        with opened(life.workers) as batches:
            state = life.live(batches, state, None if number == len(lives) else life.steps, seen)
    assert seen == whole
