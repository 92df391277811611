"""`dlexp.watch`, on a fake clock."""

import pytest
import torch

import dlexp
from dlexp import watching
from tests.support import experiment


@pytest.fixture
def spend(monkeypatch):
    spent = []
    monkeypatch.setattr(watching, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return spent.append


@pytest.mark.parametrize(
    ("first", "later", "share", "verdict"),
    [
        (9, 0.1, 0.25, "Input is holding this loop back"),
        (0.01, 0, 0, "Input is not the problem"),
        (9, 0, 0, "starting it makes that 57% in all"),
    ],
)
def test_the_share_the_verdict_and_the_step_to_paste(spend, capsys, first, later, share, verdict):
    loader = dlexp.watch(map(spend, [first, later, later, later]))
    for _, seconds in zip(loader, [6, 0.3, 0.3, 0.3], strict=True):
        spend(seconds)
    assert (loader.passes[0].batches, loader.passes[0].wait_share) == (4, pytest.approx(share))
    said = capsys.readouterr().err
    assert verdict in said and experiment(*said.split()[-2:]).step.ms == 300


def test_work_that_a_device_still_has_counts_as_step(spend):
    queued = []
    loader = dlexp.watch(range(3), sync=lambda: spend(queued.pop() if queued else 0), quiet=True)
    for _ in loader:
        queued.append(0.5)
    assert (loader.passes[0].wait_share, loader.passes[0].step_ms) == (0, 500)


def test_it_stands_in_for_the_loader_and_reports_after_a_break_or_an_error(spend, capsys):
    inner = torch.utils.data.DataLoader(range(10), batch_size=2)
    loader = dlexp.watch(inner)
    assert (len(loader), loader.sampler) == (5, inner.sampler)
    for _ in loader:
        break
    assert "1 batch(es) are too few" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        list(dlexp.watch(1 / n for n in (1, 0)))
