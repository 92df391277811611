"""Real Lightning DDP and accelerate, on two ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dlexp.demo.servers.daemon import free_ports
from tests.support import LOOPBACK, write_table


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lightning", "accelerate"])
def test_each_sample_is_trained_on_once(trainer):
    write_table("good.parquet", 48, 12)
    write_table("bad.parquet", 48, 12, bad_group=1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    script = [Path(__file__).with_name("in_trainer.py"), trainer, "good.parquet", "bad.parquet"]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_TORCH_XLA": "0"}
    done = subprocess.run(
        [*torchrun, *script], env=os.environ | quiet | LOOPBACK, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    ranks = {
        way: [json.loads(Path(f"{way}-{rank}.json").read_text()) for rank in (0, 1)]
        for way in ("plain", "watch", "batches", "skipping")
    }

    def ids(way, epoch):
        return sorted(n for rank in ranks[way] for batch in rank["epochs"][epoch] for n in batch)

    for epoch in (0, 1):
        assert ids("watch", epoch) == ids("batches", epoch) == list(range(48))
        assert [len(rank["epochs"][epoch]) for rank in ranks["skipping"]] == [6, 6]
        assert set(ids("skipping", epoch)) == set(range(48)) - set(range(12, 24))
    assert ranks["batches"][0]["epochs"][0] != ranks["batches"][0]["epochs"][1]
    assert sum(rank["skipped"] for rank in ranks["skipping"]) == 12
    assert "were repeated in place of batches" in done.stderr
    for plain, watched in zip(ranks["plain"], ranks["watch"], strict=True):
        assert (plain["epochs"], plain["next_draw"]) == (watched["epochs"], watched["next_draw"])
        assert watched["timed"] == (2 if trainer == "lightning" else 0)
    assert done.stderr.count("was not timed") == (0 if trainer == "lightning" else 2)
