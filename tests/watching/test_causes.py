"""Scripts with a planted cause, under the real trainers."""

import sys

import pytest

from dlexp.demo.servers.daemon import free_ports
from tests.support import slow
from tests.watching.support import PLANTED, TIMM, finished, line_of, losses, watched

pytestmark = pytest.mark.alone


def torchrun():
    place = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    return ["--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place]


@pytest.mark.parametrize(
    ("words", "kind", "costliest"),
    [
        ("transform lightning", "transform", "Warp"),
        ("read plain spawn", "read", "read"),
        ("collate transformers", "collate", "collate"),
        ("workers", "too few workers", "read"),
        ("restarts", "worker restarts", None),
        ("set-up", "set-up", "set-up"),
        ("none accelerate", None, None),
    ],
)
def test_the_cause_is_named(words, kind, costliest):
    done, result = watched(PLANTED, *words.split())
    (main,) = (loader for loader in result["loaders"] if loader["role"] == "training")
    assert [cause["kind"] for cause in main["causes"][:1]] == [kind] * bool(kind)
    assert (main["causes"][0]["text"] if kind else "Input is not the problem") in done.stderr
    assert costliest in (None, main["costliest"][0]["name"])
    assert [epoch["samples"] for epoch in result["epochs"]] == [96 if kind == "set-up" else 130] * 2
    if "lightning" in words or "accelerate" in words:
        places = {loader["role"]: loader["where"] for loader in result["loaders"]}
        assert len(result["loaders"]) == 2
        assert places["training"] == line_of(PLANTED, "Rows(130)")
        assert places["validation"] == line_of(PLANTED, "Rows(16)")


def test_a_slow_rank_is_named():
    _, result = watched(*torchrun(), PLANTED, "rank", "accelerate")
    main = result["loaders"][0]
    assert main["causes"][0]["text"].startswith("Rank 1 is slow")
    assert [rank["batches"] for rank in main["ranks"]] == [34, 34]


@pytest.mark.parametrize("workers", [slow(0), 2])
def test_timm_is_compiled_to_the_same_losses(numbered, workers):
    bare = finished([sys.executable, TIMM, str(numbered), str(workers)])
    done, result = watched("watch.compile=true", TIMM, numbered, workers)
    assert losses(done) == losses(bare) and len(losses(bare)) == 24
    assert "compiled: RandomResizedCropAndInterpolation" in done.stderr
    assert "compiled transform" in [cost["name"] for cost in result["loaders"][0]["costliest"]]


def test_timms_steps_are_named(numbered):
    _, result = watched(TIMM, numbered)
    (loader,) = result["loaders"]
    assert loader["where"] == line_of(TIMM, "= create_loader(")
    steps = {"read", "decode", "RandAugment", "Normalize", "__getitem__", "collate", "hand-over"}
    assert steps <= {cost["name"] for cost in loader["costliest"]}
    assert sum(cost["share"] for cost in loader["costliest"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        slow("read accelerate", "num_workers="),
        ("restarts", "persistent_workers=True"),
        ("none", None),
    ],
)
def test_explain_advises_and_saves_nothing(words, advice):
    launcher = torchrun() if "accelerate" in words else []
    quick = ["explain.trial_s=0.5", "explain.budget_s=1"]
    done, result = watched(*quick, *launcher, PLANTED, *words.split(), verb="explain")
    assert losses(done) and "saved" not in done.stdout
    verdict = result["verdict"]
    if advice:
        assert verdict["suggestions"][0]["overrides"][0].startswith(advice)
        assert f"At {line_of(PLANTED, 'Rows(130)')}, use {advice}" in done.stderr
    else:
        assert (verdict["bottleneck"], verdict["suggestions"]) == ("step", [])
