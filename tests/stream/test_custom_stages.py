"""Stages of a user's: their batches, exact resuming, `len()`, the audit and the refusals."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import dlexp
from dlexp.contracts import Stage

ROWS, SIZE = 50, 4


def picked(batch, rows):
    columns = {name: column[rows] for name, column in batch["columns"].items()}
    return {"id": batch["id"][rows], "columns": columns}


class Evens(Stage):
    stateless = True

    def process(self, batch):
        yield picked(batch, batch["id"] % 2 == 0)


class Echo(Stage):
    """Gives each batch twice, with noise from a generator object and a global generator."""

    stateless = True

    def __init__(self):
        self.rng = np.random.default_rng()

    def process(self, batch):
        for _ in range(2):
            rows = len(batch["id"])
            yield batch | {"noise": self.rng.random(rows) + np.random.random(rows)}


class Delay(Stage):
    """Holds two batches back, and gives the later one first. It has no state while it holds one."""

    def __init__(self):
        self.held = []

    def process(self, batch):
        self.held.append(batch)
        return self.finish() if len(self.held) == 2 else []

    def finish(self):
        held, self.held = self.held, []
        return held[::-1]

    def state(self):
        return None if self.held else {}


class Forgetful(Stage):
    """Numbers the rows, and does not say that it has a state."""

    keeps_rows = True
    count = 0

    def process(self, batch):
        first, self.count = self.count, self.count + len(batch["id"])
        yield batch | {"noise": torch.arange(first, self.count)}


class Numbering(Forgetful):
    def state(self):
        return {"count": self.count}

    def restore(self, state):
        self.count = state["count"]


class Noise(Stage):
    keeps_rows = stateless = True

    def process(self, batch):
        yield batch | {"noise": batch["columns"]["n"] + torch.rand(len(batch["id"]))}


class Faulty(Stage):
    def __init__(self, fault):
        self.fault, self.keeps_rows = fault, fault == "drops"

    def process(self, batch):
        if self.fault == "raises":
            raise KeyError("tokens")
        short = batch | {"id": batch["id"][:1]}
        return {"returns": batch, "drops": [short], "ragged": [short], "no_id": [{}]}.get(
            self.fault, [batch]
        )

    def state(self):
        return {1: 2} if self.fault == "state" else None


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    pq.write_table(pa.table({"n": np.arange(ROWS)}), folder / "a.parquet", row_group_size=7)
    return folder


def words(table, stages, *more):
    named = [f"stages.{name}._target_={__name__}.{name}" for name in stages.split()]
    data = ["dataset=parquet", f"dataset.path={table}", "sampler=shuffle", "sampler.window=12"]
    return [
        *data,
        "loader=pipeline",
        "loader.workers=1",
        f"loader.batch_size={SIZE}",
        *named,
        *more,
    ]


def values(batches, steps=None):
    return [
        (
            batch["id"].tolist(),
            batch["columns"]["n"].tolist(),
            batch.get("noise", batch["id"]).tolist(),
        )
        for batch in islice(batches, steps)
    ]


def test_fewer_and_more_rows_are_cut_into_full_batches(table):
    with dlexp.batches(words(table, "Evens Echo")) as batches:
        first, second = values(batches), values(batches)
        with pytest.raises(TypeError, match="not known beforehand"):
            len(batches)
    assert [len(ids) for ids, _, _ in first] == [SIZE] * 12 + [2]
    assert sorted(n for ids, _, _ in first for n in ids) == sorted([*range(0, ROWS, 2)] * 2)
    assert all(ids == column for ids, column, _ in first)
    assert len({x for _, _, noise in first + second for x in noise}) == 2 * ROWS
    with dlexp.batches(words(table, "Evens", "loader.drop_last=true")) as batches:
        assert {len(ids) for ids, _, _ in values(batches)} == {SIZE}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "stages", ["Evens", "Delay Evens Echo", "Numbering", "Forgetful", "Noise", "Echo Numbering"]
)
def test_resuming_at_every_step(table, stages, workers):
    config = words(table, stages)
    config[config.index("loader.workers=1")] = f"loader.workers={workers}"
    with dlexp.batches(config) as batches, dlexp.batches(config) as resumed:
        whole, states = [], []
        for batch in batches:
            whole += values([batch])
            states.append(json.loads(json.dumps(batches.state_dict())))
        for step, state in enumerate(states[:-1], 1):
            resumed.load_state_dict(state)
            assert values(resumed, 1) == whole[step : step + 1]
            assert resumed.state_dict() == states[step]
            resumed.load_state_dict(state)
            assert values(resumed) == whole[step:]
    checkpoint = json.loads(states[-2]["dlexp"]).get("checkpoint")
    if stages == "Noise":
        assert checkpoint is None
    else:  # only a stage that tells nothing of its state runs the epoch again
        assert (checkpoint[2] == 0) == (stages == "Forgetful")


def test_each_copy_of_a_batch_gets_its_own_draws(table):
    with dlexp.batches(words(table, "Echo Noise")) as batches:
        assert len({x for _, _, noise in values(batches) for x in noise}) == 2 * ROWS


class Gappy(torch.utils.data.Dataset):
    """Its second batch is lost whole, and its fourth lacks a sample."""

    def __len__(self):
        return 22

    def __getitem__(self, sample):
        if sample in (4, 5, 6, 7, 13):
            raise ValueError("bad")
        return sample


@pytest.mark.parametrize("stage", ["Numbering", "Delay"])
@pytest.mark.parametrize("tail", ["keep", "pad"])
def test_whole_batches_resume_around_skipped_ones(stage, tail):
    config = [f"stages.x._target_={__name__}.{stage}", f"sampler.tail={tail}", "on_error=skip"]
    config += ["loader.workers=0", f"loader.batch_size={SIZE}"]

    def seen(batch):
        return batch["data"].tolist(), batch.get("noise", batch["id"]).tolist()

    with dlexp.batches(config, dataset=Gappy()) as batches:
        whole, states = zip(*((seen(b), batches.state_dict()) for b in batches), strict=True)
        assert len(whole) == (6 if tail == "pad" else 5)
        for step, state in enumerate(states[:-1], 1):
            batches.load_state_dict(state)
            assert tuple(map(seen, batches)) == whole[step:]


def test_a_rank_resumes_from_the_state_of_another(table, caplog):
    config = words(table, "Numbering")
    with dlexp.batches(config, rank=0, world_size=2) as batches:
        values(batches, 3)
        state = batches.state_dict()
    with dlexp.batches(config, rank=1, world_size=2) as batches:
        whole = values(batches)
        assert len(whole) == len(batches)
        batches.load_state_dict(state)
        assert values(batches) == whole[3:]
    assert "stages of rank 0" in caplog.text


@pytest.mark.parametrize(
    ("saved", "now", "world", "refusal"),
    [
        ("Numbering", "Numbering", 2, "same ranks"),
        ("Numbering", "Evens", 1, "other stages"),
        ("Numbering", "", 1, "other stages"),
        ("", "Evens", 1, "other stages"),
        ("Noise", "Noise", 2, None),
    ],
)
def test_a_state_that_the_stages_cannot_follow_is_refused(table, saved, now, world, refusal):
    with dlexp.batches(words(table, saved)) as batches:
        values(batches, 3)
        state = batches.state_dict()
    with dlexp.batches(words(table, now), rank=0, world_size=world) as batches:
        batches.load_state_dict(state)
        if refusal is None:
            assert sum(len(ids) for ids, _, _ in values(batches)) == (ROWS - 3 * SIZE) // 2
        else:
            with pytest.raises(dlexp.UsageError, match=refusal):
                values(batches)


def test_ranks_in_step_refuse_a_stage_that_changes_the_rows(table):
    batches = dlexp.batches(words(table, "Evens"), rank=0, world_size=2)
    with batches, pytest.raises(dlexp.UsageError, match="would hang"):
        values(batches)
    with dlexp.batches(words(table, "Evens", "sampler.tail=keep"), rank=0, world_size=2) as batches:
        assert values(batches)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", "stages.Faulty failed: KeyError"),
        ("returns", "must yield its batches"),
        ("drops", "sets keeps_rows"),
        ("ragged", "not as many rows in 'columns/n'"),
        ("no_id", "with `id` among them"),
        ("state", "must be JSON"),
    ],
)
def test_a_faulty_stage_is_named(table, fault, message):
    batches = dlexp.batches(words(table, "Faulty", f"stages.Faulty.fault={fault}"))
    with batches, pytest.raises(dlexp.DlexpError, match=message):
        values(batches)


def test_what_cannot_run_stages_is_refused_on_opening(table):
    with pytest.raises(dlexp.UsageError, match="no stage"):
        dlexp.batches(words(table, "", "stages.x._target_=builtins.dict"))
    unordered = [word.replace("=pipeline", "=torch") for word in words(table, "Evens")]
    with pytest.raises(dlexp.UsageError, match="cannot run the key stages"):
        dlexp.batches([*unordered, "loader.in_order=false"])


def test_a_run_audits_the_samples_that_go_into_the_stages(table):
    result = dlexp.run(words(table, "Evens", "epochs=1", "tracking.enabled=false"))
    epoch = result.epochs[0]
    assert (result.status, epoch.audit.level, epoch.audit.delivered) == ("ok", "ids", ROWS)
    assert (epoch.counts["rows_from_the_stages"], epoch.batches) == (ROWS // 2, 7)
