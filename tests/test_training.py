import json
import os
import subprocess
import sys

import pytest

import dlexp


def test_a_ddp_loop_gets_equal_shares_and_does_not_hang(tmp_path):
    words = ["dataset=custom", "dataset.factory._target_=tests.user_code.Squares"]
    words += ["dataset.factory.count=10001", "sampler=shuffle", "loader.batch_size=100"]
    code = f"""
import json, sys, dlexp, torch, torch.distributed as dist
with dlexp.batches({words}) as batches:  # before the group exists
    dist.init_process_group("gloo", "file://{tmp_path}/group", rank=int(sys.argv[1]), world_size=2)
    model, ids = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), []
    for batch in batches:
        model(batch["data"]["noise"][:, None]).sum().backward()
        ids += batch["id"].tolist()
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
    assert (count, other_count, len(ids), len(other_ids)) == (51, 51, 5001, 5001)
    assert set(ids + other_ids) == set(range(10001))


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
