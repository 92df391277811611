"""Each probe of `explain` and `tune` runs its part of the chain, in this process."""

from contextlib import closing

import pytest

import dlexp
from dlexp.contracts import Place, Probe
from dlexp.input.rank import Opening
from dlexp.measure.probes import PROBES
from dlexp.measure.store_probe import StoreProbe
from dlexp.tally import Tally
from tests.support import write_table


@pytest.mark.parametrize("stage", [*PROBES, "store"])
def test_a_probe_delivers_its_rows(stage):
    write_table("a.parquet", 60, 10)
    words = ["dataset=parquet", "dataset.path=a.parquet", "sampler=shuffle", "loader=pipeline"]
    with dlexp.batches([*words, "loader.workers=1", "loader.batch_size=5"]) as batches:
        opened, settings = (
            batches._opened.input,
            Probe(stage=stage, first=0, rows=20, warm_up_rows=10),
        )
        experiment = opened.experiment.model_copy(update={"probe": settings})
        parts = experiment, opened.store, batches._opened._index, opened.port, Opening(), Place()
        with closing(PROBES.get(stage, StoreProbe)(*parts)) as probe:
            warm_up, timed = (
                list(probe.deliver(probe.connect(probe.plan(epoch, 0, 1)), Tally()))
                for epoch in (0, 1)
            )
    first, second = ([n for batch in run for n in batch["id"].tolist()] for run in (warm_up, timed))
    assert ("columns" in timed[0]) == (stage not in ("read", "store"))
    if stage in ("transfer", "step"):
        assert (len(first), second) == (5, first * len(timed))
    else:
        assert (len(first), len(second)) == (10, 20)
        assert stage == "decode" or not set(first) & set(second)
