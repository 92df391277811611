from pathlib import Path

import pytest

import dlexp
from dlexp.config import tuned
from dlexp.config.jobs import expand, variant
from dlexp.contracts import Tune
from dlexp.display.console import Screen
from dlexp.results.schema import Node
from dlexp.studies import tune
from dlexp.studies.search import pinned
from tests.results.test_results import made_up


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


class Modelled:
    """A stand-in for `Trials`, whose figures come from a function of the config."""

    spent_s = usual_s = covered_s = 0

    def __init__(self, model, *words):
        self.command, self.model, self.count = expand([*words, "hydra.run.dir=."]), model, 0

    def job(self, words):
        return variant(self.command, words, Path())

    def run(self, words, seconds=None):
        self.count += 1
        job = self.job(words)
        speed, megabytes = self.model(job.config, self.count)
        result = made_up("trial", [speed])
        result.config, result.options, result.ran = job.config, job.options, {}
        result.topology = [Node(node=0, host="h", ranks=1, cpus=2)]
        result.summary.peak_memory_bytes, result.summary.cpu_s_per_sample = megabytes * 10**6, 1e-6
        # Read-ahead hides a lack of data in a trial that is shorter than `covered_s`.
        busy = result.summary.utilization_low = min(speed / 100, 1)
        result.summary.utilization = 1 if (seconds or 0) < self.covered_s else busy
        return result

    def tuned(self, how=tune._settings, **options):
        return how(self, self.command.jobs[0], Tune(**options), Screen(quiet=True)).tuning


def test_it_climbs_until_memory_runs_out():
    def model(config, count):
        readers = config["loader"].get("readers", 1)
        return 10 * readers + count % 3, 10 * readers

    words = Modelled(model, "dataset=files").tuned(memory_gb=1.5).overrides
    assert words == ["loader=pipeline", "loader.readers=128"]
    with pytest.raises(dlexp.DlexpError, match="Nothing that was tried fits"):
        Modelled(model, "dataset=files").tuned(memory_gb=0.001)


def test_a_gain_that_fresh_runs_do_not_confirm_is_dropped():
    lucky = Modelled(
        lambda config, count: (300 if count == 2 else 100 + count % 5, 1), "dataset=files"
    )
    tuning = lucky.tuned()
    assert tuning.overrides == [] and tuning.gain.low < 1
    assert "pipeline" not in Path("tuned.yaml").read_text()


@pytest.mark.parametrize(
    ("supply", "most", "found"), [(500, 16, (5, True)), (50, 16, (0, True)), (900, 6, (6, False))]
)
def test_how_many_accelerators_are_fed(supply, most, found):
    trials = Modelled(lambda config, count: (supply / config["ranks"], 1), "step=resnet50_h100")
    tuning = trials.tuned(tune._accelerators, max_accelerators=most)
    assert (tuning.accelerators, tuning.accelerators_exact) == found


@pytest.mark.parametrize(("budget_s", "exact"), [(120, True), (5, False)])
def test_ranks_that_read_ahead_covered_do_not_count_as_fed(budget_s, exact):
    trials = Modelled(lambda config, count: (300 / config["ranks"], 1), "step=resnet50_h100")
    trials.covered_s = 20
    tuning = trials.tuned(tune._accelerators, budget_s=budget_s)
    assert (tuning.accelerators, tuning.accelerators_exact) == (3, exact)
    assert ("read-ahead" in tuning.limit) != exact


def test_what_a_preset_sets_is_left_alone_and_secrets_are_not_written():
    job = expand(["experiment=cache_payoff"]).jobs[0]
    assert pinned(job, expand([]).jobs[0]) >= {"loader", "loader.readers", "loader.workers"}
    words = ["storage=s3", "storage.secret_key=hunter2", "storage.access_key=me", "hydra.run.dir=."]
    assert "storage.secret_key" in tuned.write(expand(words), [])
    assert "hunter2" not in Path("tuned.yaml").read_text()
