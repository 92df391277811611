"""`repeats=auto`, on a stand-in for the trials whose rates are given."""

import itertools

import pytest

import dlexp
from dlexp.cli import main
from dlexp.session import leader
from tests.results.test_results import made_up

WORDS = ["dataset=files", "dataset.synthetic.count=4", "repeats=auto", "tracking.enabled=false"]


@pytest.fixture
def rates(monkeypatch):
    """From each job's seed to the rates of its repeats, which go round."""
    given = {}

    def trial(runner, logbook, job, result, repeat):
        rate = next(itertools.islice(itertools.cycle(given[job.experiment.seed]), repeat, None))
        if rate is None:
            raise KeyboardInterrupt
        one = made_up("", [rate, rate])
        result.epochs += [epoch.model_copy(update={"repeat": repeat}) for epoch in one.epochs]
        result.trials += one.trials
        result.topology = runner.topology(job)

    monkeypatch.setattr(leader, "measure_repeat", trial)
    return given


def repeats(*words):
    results = dlexp.sweep([*WORDS, *words])
    assert all(result.status == "ok" for result in results)
    return [len(result.trials) for result in results], results


def test_only_the_undecided_jobs_run_again(rates):
    rates |= {1: [5000], 2: [1000, 1010], 3: [900, 905]}
    (alone, *close), results = repeats("seed=1,2,3")
    assert alone == 1 and 2 <= close[0] == close[1] <= 4
    assert not any("undecided" in note for result in results for note in result.notes)


def test_it_ends_at_its_budget_or_its_most_repeats_and_says_so(rates):
    rates |= {1: [900, 1100], 2: [1100, 900]}
    for budget, count, said in ((1e-9, 1, "repeats_budget_s=1e-09"), (600, 20, "20 repeats")):
        counts, results = repeats("seed=1,2", f"repeats_budget_s={budget}")
        assert counts == [count] * 2 and f"ended at {said}" in " ".join(results[0].notes)


def test_one_job_runs_until_its_rate_is_known(rates):
    rates[0] = [1000, 1020]
    assert len(dlexp.run(WORDS).trials) == 3


def test_an_interrupted_one_resumes(rates, capsys):
    rates |= {1: [1000, 1001], 2: [1000, None]}
    assert main(["-m", *WORDS, "seed=1,2", "hydra.sweep.dir=s"]) == 130
    rates[2] = [1000, 1001]
    capsys.readouterr()
    assert main(["--resume", "s"]) == 0
    output = capsys.readouterr().out
    assert output.count("Running") == 1 and "equal within 5%" in output


@pytest.mark.slow
def test_real_trials():
    words = [*WORDS, "loader=pipeline", "storage.delay_ms=30,31", "repeats_budget_s=5"]
    results = dlexp.sweep(words)
    assert [result.config["repeats"] for result in results] == ["auto"] * 2
    assert all(len(result.epochs) == 3 * len(result.trials) > 0 for result in results)
