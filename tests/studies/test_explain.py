"""Planted bottlenecks are sleeps, or far apart, so that a busy machine does not move them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dlexp
from dlexp.cli import main
from dlexp.contracts import Ranges
from dlexp.measure.probes import _rows_from
from dlexp.measure.setup_time import SetupTime
from dlexp.studies.explain import _bottleneck
from dlexp.tally import Tally
from tests.datasets.test_custom import custom
from tests.studies import modelled
from tests.support import SMALL, mlflow_runs, noted, noting, results_here

BRIEF = ["explain.trial_s=0.3", "explain.budget_s=0.1", "tracking.enabled=false"]
FILES = ["dataset=files", "dataset.synthetic.size_kb=1", "loader=pipeline", "loader.batch_size=4"]


@pytest.mark.alone
def test_slow_storage_is_named_and_no_trial_reads_anothers_files(tmp_path, capsys):
    words = [*FILES, "storage.delay_ms=40", "loader.readers=1", *noting(tmp_path)]
    words += ["device._target_=tests.fakes.SlowLink"]
    words += [f"dataset.path={tmp_path}/data", f"dataset.list={tmp_path}/list"]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.bin").write_bytes(b"x")
    (tmp_path / "list").write_text("a.bin\n" * 50_000)  # more than any machine gets through
    assert main(["explain", *words, *BRIEF, "tracking.enabled=true"]) == 0
    *trials, result = sorted(results_here(), key=lambda result: result["verdict"] is not None)
    verdict, output = result["verdict"], capsys.readouterr().out
    assert verdict["bottleneck"] == "storage" and 0 < verdict["ceilings"]["storage"] <= 25
    for stage in ("decode", "transfer", "step"):
        assert verdict["ceilings"][stage] > verdict["ceilings"]["storage"]
    idea = next(one for one in verdict["suggestions"] if one["overrides"] == ["loader.readers=32"])
    assert idea["gain_interval"][0] < idea["gain"] < idea["gain_interval"][1]
    assert "Add loader.readers=32" in output and "says nothing about the storage" in output
    end = 0
    for trial in sorted(trials, key=lambda trial: trial["started"]):
        if (probe := trial["config"]["probe"])["stage"] in ("whole", "read"):
            assert probe["first"] >= end
            end = probe["first"] + sum(epoch["samples"] for epoch in trial["epochs"])
    stepped = noted(tmp_path)
    assert end < 50_000 and max(stepped) == end - 1
    assert [run.data.tags["dlexp.bottleneck"] for run in mlflow_runs()[1]] == ["storage"]


def stages(**ceilings):
    """Return a model in which the whole job is as fast as its slowest stage."""
    ceilings = {"read": 1000, "decode": 1000, "transfer": 1000} | ceilings

    def model(job, result):
        summary, own = result.summary, dict(ceilings)
        if job.config["dataset"].get("normalise") == "device":
            own["transfer"] *= 4
        summary.stage_s_per_sample = {"transfer": 1, "step": own.get("step")}
        if "step" in own:
            summary.utilization = summary.utilization_low = min(own.values()) / own["step"]
        return own.get(job.experiment.probe.stage, min(own.values()))

    return model


def test_cold_files_stay_cold_for_every_trial_and_input_may_not_be_the_problem(monkeypatch):
    def model(job, result):
        result.epochs[0].cache = "cold"
        return stages(step=40)(job, result)

    session = modelled.install(monkeypatch, model)
    result = dlexp.explain([*FILES, "step=sleep"])
    assert (result.verdict.bottleneck, result.verdict.suggestions) == ("step", [])
    caches = {job.experiment.probe.stage: job.experiment.cache for job in session.jobs}
    assert [stage for stage, cache in caches.items() if cache == "cold"] == ["whole", "read"]
    assert any("found it cold" in warning for warning in result.warnings)


def test_a_slow_link_gets_fewer_bytes(monkeypatch):
    modelled.install(monkeypatch, stages(transfer=80))
    verdict = dlexp.explain(["loader=pipeline"]).verdict
    assert (verdict.bottleneck, verdict.ceilings["transfer"]) == ("transfer", 80)
    assert verdict.suggestions[0].overrides == ["dataset.normalise=device"]


def test_a_users_loader_with_only_some_of_the_pipelines_keys(tmp_path, monkeypatch):
    modelled.install(monkeypatch, stages(read=10))
    (tmp_path / "loader").mkdir()
    (tmp_path / "loader/own.yaml").write_text("_target_: tests.fakes.OwnLoader\nworkers: 1")
    verdict = dlexp.explain([*FILES, "loader=own"], config_dir=tmp_path).verdict
    assert verdict.bottleneck == "storage"


@pytest.mark.parametrize(("blocked_s", "bottleneck"), [(0.01, "storage"), (0, "decode")])
def test_own_code_that_waits_or_computes_and_a_trial_that_fails(monkeypatch, blocked_s, bottleneck):
    def model(job, result):
        result.summary.stage_blocked_s_per_sample = {"dataset": blocked_s}
        result.summary.stage_cpu_s_per_sample = {"dataset": 0.001}
        return None if job.extra == ("loader.workers=2",) else 100 * job.config["loader"]["workers"]

    modelled.install(monkeypatch, model)
    result = dlexp.explain(custom("Squares", "loader.workers=1"))
    assert result.verdict.bottleneck == bottleneck
    assert any("loader.workers=2 failed, and is left out" in text for text in result.warnings)
    assert result.verdict.own_code.scaling["1"] == pytest.approx(100)
    assert "2" not in result.verdict.own_code.scaling


@pytest.mark.alone
def test_a_real_datasets_set_up_is_told_from_its_steady_rate(capsys):
    words = custom(
        "SlowToStart", "loader.workers=1", "loader.batch_size=4", setup_s=0.6, pause=0.002
    )
    words += [*BRIEF, "loader.prefetch=1", "explain.loaders=[]"]
    verdict = dlexp.explain(words, quiet=False).verdict
    assert verdict.bottleneck == "decode"  # with the set-up, it is blocked most of the time
    assert verdict.setup_s > 0.3 and "s to set up in each epoch" in capsys.readouterr().out
    assert verdict.own_code.blocked_s_per_sample < verdict.own_code.cpu_s_per_sample
    assert len(verdict.own_code.scaling) > 1
    assert any("user_code.py" in function for function in verdict.own_code.costliest)


def test_set_up_is_what_the_first_batches_took_beyond_the_later_ones(monkeypatch):
    now, tally, setup = [0.0], Tally(), SetupTime(workers=2)
    monkeypatch.setattr("dlexp.measure.setup_time.perf_counter", lambda: now[0])

    def batches():
        for seconds in (3, 0, 1, 0, 1, 0):  # two workers take 2 s to start, and 1 s for a batch
            now[0] += seconds
            tally.seconds["dataset"] += 3 if now[0] == 3 else 1
            yield {"id": [0]}

    plan = SimpleNamespace(deadline=0.5)
    assert len(list(setup.watch(batches(), plan, tally))) == 6
    assert (setup.seconds, plan.deadline) == (2, 3.5)
    assert (tally.seconds["dataset"], tally.seconds["setup"]) == (6, 4)


def test_a_step_that_waits_for_data_is_not_the_bottleneck():
    ceilings = {"storage": 900, "decode": 300, "step": 200}
    assert [_bottleneck(ceilings, busy) for busy in (0.6, 0.9)] == ["decode", "step"]


def test_a_window_starts_at_a_block_and_goes_round():
    window = _rows_from(Ranges(np.array([0, 20, 10]), np.array([10, 30, 20])), 50, 15)
    assert (window.starts.tolist(), window.stops.tolist()) == ([10, 0], [20, 5])


@pytest.mark.slow
def test_a_sweep_and_a_wrong_path_are_refused(capsys):
    assert (
        main(["explain", "experiment=decoders"]) == main(["tune", "dataset.path=no", *SMALL]) == 2
    )
    error = capsys.readouterr().err
    assert "takes one config" in error and "No images in" in error
    assert not list(Path().rglob("tuned.yaml"))
