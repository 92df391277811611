import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_ind

import dlexp
from dlexp.display.console import Screen
from dlexp.results.cautions import cautions
from dlexp.results.noise import Observed, ratio
from dlexp.results.statistics import ranking, summarise

STORED = Path(__file__).with_name("format1.json")


def made_up(name, *repeats):
    """A result whose later epochs ran at these rates, after a slow first one."""
    result = dlexp.load(STORED)
    epoch, trial = result.epochs[0], result.trials[0]
    result.name, result.warnings = name, []
    epoch.ranks[0].waits_s = [0.01] * 20
    result.epochs = [
        epoch.model_copy(
            update={
                "repeat": r,
                "epoch": e,
                "samples": 1000,
                "batches": 20,
                "seconds": 1000 / rate,
                "other_cpu_share": 0,
                "stages": epoch.stages | {"step": epoch.utilization * 1000 / rate},
            }
        )
        for r, rates in enumerate(repeats)
        for e, rate in enumerate([1, *rates])
    ]
    result.trials = [trial] * len(repeats)
    result.summary = summarise(result.epochs, result.trials)
    return result


def places(*results):
    return [(place.place, place.result.name) for place in ranking(results)]


def test_a_stored_result_opens_whole():
    assert dlexp.load(STORED).model_dump(exclude_unset=True) == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "Upgrade"), ('{"format": 1', "Cannot read"), ("[]", "not a dlexp result")],
)
def test_other_files_are_refused(text, message):
    Path("result.json").write_text(text)
    with pytest.raises(dlexp.UsageError, match=message):
        dlexp.load(".")


def test_throughput_is_samples_over_time_in_later_epochs():
    assert made_up("a", [100, 300]).summary.samples_per_s == pytest.approx(150)
    assert made_up("a", []).summary.samples_per_s == pytest.approx(1)


def test_ties():
    fast, near = made_up("fast", [1000, 1001]), made_up("near", [970, 971])
    noisy, slow = made_up("noisy", [700, 1100]), made_up("slow", [300, 310])
    assert places(slow, noisy, near, fast) == [(1, "fast"), (1, "near"), (1, "noisy"), (4, "slow")]
    repeated = made_up("a", [1000], [1001], [999]), made_up("b", [970], [971], [969])
    assert places(*repeated) == [(1, "a"), (2, "b")]


def test_a_noisy_leader_does_not_tie_jobs_that_differ():
    noisy, steady = made_up("noisy", [310, 410]), made_up("steady", [322, 328])
    slow, slower = made_up("slow", [230.8, 231.2]), made_up("slower", [226, 226.1])
    assert places(slower, steady, slow, noisy) == [
        (1, "noisy"),
        (1, "steady"),
        (3, "slow"),
        (3, "slower"),
    ]


def test_with_enough_repeats_of_equal_noise_significance_is_students():
    rng = np.random.default_rng(0)
    for _ in range(200):
        a, b = rng.normal(0, 0.01, 8), rng.normal(0.01, 0.01, 8)
        found = ratio(Observed(np.exp(a), True), Observed(np.exp(b), True))
        theirs = np.exp(ttest_ind(b, a).confidence_interval())
        assert (found.low, found.high) == pytest.approx(theirs, abs=2e-4)


def test_cautions():
    result = made_up("a", [100, 101])
    result.environment.cpus = 4
    assert not list(cautions(result, 4))
    result.epochs[1].other_cpu_share = 0.5
    assert [text.split()[:2] for text in cautions(result, 5)] == [
        ["5", "workers"],
        ["Other", "programs"],
    ]
    assert any("varied" in text for text in cautions(made_up("a", [100, 200])))
    assert any("first epochs" in text for text in cautions(made_up("a", [])))


def test_names_stay_text(capsys):
    Screen().sweep_done([made_up("[bold]x[/] :smile: \x1b[2J\udcff", [100, 101])], "here")
    assert r"[bold]x[/] :smile: \x1b[2J\udcff" in capsys.readouterr().out
