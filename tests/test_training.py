import json
import os
import subprocess
import sys

import pytest

import dlexp
from tests.support import SMALL


def test_torch_distributed_shards_and_pads(numbered, tmp_path):
    words = [
        f"dataset.path={numbered}",
        *SMALL,
        "dataset.limit=49",
        "loader=pipeline",
        "sampler=shuffle",
    ]
    code = f"""
import json, sys, dlexp, torch.distributed as dist
with dlexp.batches({words} + ["loader.batch_size=8"]) as batches:  # before the group exists
    dist.init_process_group("gloo", "file://{tmp_path}/group", rank=int(sys.argv[1]), world_size=2)
    ids = [i for batch in batches for i in batch["id"].tolist()]
    print(json.dumps([len(batches), ids]))
dist.barrier()"""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, str(rank)], stdout=subprocess.PIPE, env=environment
        )
        for rank in range(2)
    ]
    (count, ids), (other_count, other_ids) = (
        json.loads(r.communicate()[0].splitlines()[-1]) for r in ranks
    )
    assert (count, other_count, len(ids), len(other_ids)) == (4, 4, 25, 25)
    assert set(ids + other_ids) == set(range(49))


def test_misuse_is_named(numbered):
    with pytest.raises(dlexp.UsageError, match="as a list"):
        dlexp.batches("loader=pipeline")
    with pytest.raises(dlexp.UsageError, match="world_size"):
        dlexp.batches([], rank=2, world_size=2)
    with pytest.raises(dlexp.UsageError, match="is a sweep"):
        dlexp.run(["experiment=decoders"])
    with pytest.raises(dlexp.UsageError, match="leaves no batch"):
        dlexp.batches([f"dataset.path={numbered}", "loader.drop_last=true"])
    with dlexp.batches([f"dataset.path={numbered}"]) as batches:
        pass
    with pytest.raises(dlexp.UsageError, match="closed"):
        iter(batches)
