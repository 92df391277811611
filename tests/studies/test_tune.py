import itertools
from pathlib import Path

import pytest

import dlexp
from dlexp.config import tuned
from dlexp.config.jobs import expand
from dlexp.studies.climbing import pinned
from tests.studies import modelled


@pytest.mark.alone
def test_the_tuned_config_is_faster_and_runs_and_trains(tmp_path):
    (tmp_path / "storage").mkdir()
    (tmp_path / "storage/far.yaml").write_text("defaults: [posix]\ndelay_ms: 20")
    words = ["dataset=files", "dataset.synthetic.size_kb=1", "storage=far", "loader.batch_size=4"]
    words += ["loader.workers=1", "tracking.enabled=false", "tune.trial_s=0.4", "tune.budget_s=1"]
    result = dlexp.tune(words, config_dir=tmp_path)
    assert result.tuning.overrides[0] == "loader=pipeline" and result.tuning.gain.low > 1
    assert not any("workers" in tried or "batch" in tried for tried in result.tuning.tried)
    (job,) = expand([], False, result.folder, "tuned").jobs
    assert (
        job.config["loader"] == result.config["loader"] and job.config["storage"]["delay_ms"] == 20
    )
    with dlexp.batches(["dataset.limit=9"], config_dir=result.folder, config_name="tuned") as found:
        assert [len(batch["id"]) for batch in found] == [4, 4, 1]


@pytest.fixture
def tuning(monkeypatch):
    """Return a function that runs `tune` on a model of the trials."""

    def tune(model, *words):
        modelled.install(monkeypatch, model)
        return dlexp.tune([*words, "hydra.run.dir=."]).tuning

    return tune


def test_it_climbs_until_memory_runs_out(tuning):
    def model(job, result):
        readers = job.config["loader"].get("readers", 1)
        result.summary.peak_memory_bytes = readers * 10**7
        return 10 * readers

    found = tuning(model, "dataset=files", "tune.memory_gb=1.5")
    assert found.overrides == ["loader=pipeline", "loader.readers=128"]
    with pytest.raises(dlexp.DlexpError, match="Nothing that was tried fits"):
        tuning(model, "dataset=files", "tune.memory_gb=0.001")


def test_a_gain_that_fresh_runs_do_not_confirm_is_dropped(tuning):
    counts = itertools.count()
    found = tuning(lambda *_: 300 if (n := next(counts)) == 2 else 100 + n % 5, "dataset=files")
    assert found.overrides == [] and found.gain.low < 1
    assert "pipeline" not in Path("tuned.yaml").read_text()


def shared_supply(supply, covered_s=0):
    """Each rank takes 100 samples a second. Read-ahead hides a lack for `covered_s`."""

    def model(job, result):
        rate = supply / (1 if job.config["ranks"] == "auto" else job.config["ranks"])
        summary = result.summary
        busy = summary.utilization_low = min(rate / 100, 1)
        summary.utilization = 1 if job.experiment.duration_s < covered_s else busy
        return rate

    return model


ACCELERATORS = ["step=sleep", "tune.accelerators=true"]


@pytest.mark.parametrize(
    ("supply", "most", "count", "limit"),
    [(500, 16, 5, "the storage"), (50, 16, 0, "the storage"), (900, 6, 6, "tune.max_accelerators")],
)
def test_how_many_accelerators_are_fed(tuning, supply, most, count, limit):
    found = tuning(shared_supply(supply), *ACCELERATORS, f"tune.max_accelerators={most}")
    assert (found.accelerators, found.accelerators_exact) == (count, count < most)
    assert found.limit.startswith(limit)


@pytest.mark.parametrize(("budget_s", "exact"), [(10_000, True), (1000, False)])
def test_ranks_that_read_ahead_covered_do_not_count_as_fed(tuning, budget_s, exact):
    found = tuning(shared_supply(300, covered_s=1000), *ACCELERATORS, f"tune.budget_s={budget_s}")
    assert (found.accelerators, found.accelerators_exact) == (3, exact)
    assert ("read-ahead" in found.limit) != exact


def test_what_a_preset_sets_is_left_alone_and_secrets_are_not_written():
    job = expand(["experiment=cache_payoff"]).jobs[0]
    assert pinned(job, expand([]).jobs[0]) >= {"loader", "loader.readers", "loader.workers"}
    words = ["storage=s3", "storage.secret_key=hunter2", "storage.access_key=me", "hydra.run.dir=."]
    assert "storage.secret_key" in tuned.write(expand(words), [])
    assert "hunter2" not in Path("tuned.yaml").read_text()
