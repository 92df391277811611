"""A user's code runs in worker processes, as it is at the start of each pass."""

import errno
import gzip
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.utils.data import ConcatDataset, Subset, default_collate
from torchvision import transforms as T

import dlexp
from dlexp.errors import StallError
from dlexp.loaders.shared import Lender
from dlexp.runtime import clock, forking, heartbeat, patience
from dlexp.storage.posix import Folder
from tests.support import whole_epoch
from tests.user_code import Squares

LEVEL = 0


class Changing:
    shared = 0

    def __init__(self):
        self.own = 0

    def __len__(self):
        return 6

    def __getitem__(self, sample):
        return torch.tensor([self.own, self.shared, LEVEL])

    __call__ = __getitem__


class Calling:
    """A Dataset, or a transform, that calls a function."""

    def __init__(self, function, count=6):
        self.function, self.count = function, count

    def __len__(self):
        return self.count

    def __getitem__(self, sample):
        return self.function(sample)

    __call__ = __getitem__


def process_id(*ignored):
    return torch.tensor(os.getpid())


@pytest.mark.parametrize("loader", ["torch", "pipeline"])
@pytest.mark.parametrize("role", ["dataset", "transform", "collate_fn"])
def test_changes_between_passes_take_effect(numbered, monkeypatch, loader, role):
    changing, words = Changing(), [f"loader={loader}", "loader.workers=2", "loader.batch_size=2"]
    objects = {role: changing}
    if role == "transform":
        words += [f"dataset.path={numbered}", "dataset.limit=6", "dataset.decoder=pillow"]
    else:
        objects.setdefault("dataset", Squares(6))
    with dlexp.batches(words, **objects) as batches:
        for epoch in range(3):
            next(iter(batches))
            changing.own = epoch
            monkeypatch.setattr(Changing, "shared", epoch)
            monkeypatch.setitem(globals(), "LEVEL", epoch)
            seen = torch.cat([batch.get("data", batch.get("image")) for batch in batches])
            assert seen.unique().tolist() == [epoch]


@pytest.mark.parametrize("processes", ["auto", 0])
def test_the_decoded_cache_follows_a_changed_transform(numbered, processes):
    transform = T.Compose([T.Resize((8, 8)), T.ToTensor(), T.Normalize(0.0, 1.0)])
    words = [f"dataset.path={numbered}", "loader=pipeline", "loader.batch_size=10"]
    cached = ["loader.decoded_cache=memory", f"loader.processes={processes}"]
    changes = [
        lambda: None,
        lambda: setattr(transform.transforms[0], "size", (12, 12)),
        lambda: setattr(transform.transforms[2], "mean", 0.5),
        lambda: transform.transforms.append(T.RandomErasing(1.0, value=9.0)),
        lambda: transform.transforms.append(lambda image: image + 1),
    ]
    plain = dlexp.batches([*words, "loader.workers=0"], transform=transform)
    with plain, dlexp.batches([*words, *cached], transform=transform) as batches:
        for change in changes:
            change()
            for _ in range(2):
                for ours, theirs in zip(batches, plain, strict=True):
                    assert ours["image"].equal(theirs["image"])


def test_workers_with_a_compiled_transform_stay_until_it_changes(numbered):
    transform = T.Compose([T.RandomResizedCrop(8), T.ToTensor()])
    words, before = [f"dataset.path={numbered}", "loader=pipeline"], psutil.Process().children()
    with dlexp.batches(words, transform=transform) as batches:
        workers = []
        for side in (8, 8, 6):
            transform.transforms[0].size = (side, side)
            assert {batch["image"].shape[-1] for batch in batches} == {side}
            workers.append(set(psutil.Process().children()) - set(before))
    assert workers[0] == workers[1] != workers[2]


def test_workers_share_the_decoded_cache_across_passes(tmp_path, numbered):
    for file in sorted(numbered.glob("*/*"))[:8]:
        (tmp_path / file.name).write_bytes(file.read_bytes())
    words = [f"dataset.path={tmp_path}", "loader=pipeline", "loader.workers=2", "sampler=shuffle"]
    words += ["loader.batch_size=2", "loader.decoded_cache=memory"]
    with dlexp.batches(words, transform=lambda i: torch.tensor([i.width, os.getpid()])) as batches:
        list(batches)
        for file in tmp_path.iterdir():
            file.unlink()
        for batch in batches:
            assert batch["image"][:, 0].equal(batch["id"] + 24)
            assert os.getpid() not in batch["image"][:, 1]


def test_a_compressed_file_is_decoded_in_a_process():
    Path("a.jsonl.gz").write_bytes(gzip.compress(b'{"n": 1}\n' * 4))
    words = ["dataset=records", "dataset.path=a.jsonl.gz", "loader.workers=1"]
    with dlexp.batches([*words, f"dataset.decode={__name__}.decode_to_process_id"]) as batches:
        (batch,) = batches
    assert len(batch["data"]) == 4 and os.getpid() not in batch["data"]


def decode_to_process_id(raw):
    return os.getpid()


@pytest.mark.parametrize("loader", ["torch", "pipeline"])
@pytest.mark.parametrize("role", ["dataset", "transform"])
def test_code_that_cannot_go_to_a_process_runs_here_and_says_so(numbered, caplog, loader, role):
    lock = threading.Lock()
    forking.claim("obstore")
    words = [f"dataset.path={numbered}", "dataset.decoder=pillow"] if role == "transform" else []
    code = Calling(lambda *ignored: process_id(lock))
    with dlexp.batches([*words, f"loader={loader}"], **{role: code}) as batches:
        for _ in range(2):
            (batch,) = batches
            assert batch.get("data", batch.get("image")).unique().tolist() == [os.getpid()]
    (said,) = caplog.messages
    assert "this process" in said and "obstore" in said and "lock" in said


def test_a_process_that_the_system_refuses_is_told_and_done_without(monkeypatch, caplog):
    def refuse():
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(os, "fork", refuse)
    with dlexp.batches(["loader=pipeline"], dataset=Calling(process_id)) as batches:
        assert next(iter(batches))["data"].unique().tolist() == [os.getpid()]
    assert "Cannot allocate memory" in caplog.text


@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_a_daemonic_process_has_workers_too(monkeypatch, loader):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with dlexp.batches([f"loader={loader}"], dataset=Calling(process_id)) as batches:
        assert os.getpid() not in next(iter(batches))["data"]
    assert multiprocessing.current_process().daemon


@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_workers_do_not_share_the_position_of_a_file_that_was_open_before(loader):
    Path("bytes").write_bytes(bytes(range(6)))
    both = multiprocessing.Barrier(2)
    np.savez("arrays.npz", *(np.full(10_000, n) for n in range(6)))
    with open("bytes", "rb", buffering=0) as file, np.load("arrays.npz") as arrays:

        def read(sample):
            file.seek(sample)
            both.wait(60)
            return torch.tensor([file.read(1)[0], arrays[f"arr_{sample}"][-1]])

        words = [f"loader={loader}", "loader.workers=2", "loader.batch_size=3"]
        with dlexp.batches(words, dataset=Calling(read)) as batches:
            rows = torch.cat([batch["data"] for batch in batches])
        assert rows.T.tolist() == [list(range(6))] * 2 and file.tell() == 0


@pytest.mark.parametrize("mode", ["r+b", "w+b", "a+b", "temporary"])
def test_workers_do_not_share_the_position_of_a_writable_file(mode):
    Path("bytes").touch()
    both = multiprocessing.Barrier(2)
    opened = tempfile.TemporaryFile if mode == "temporary" else partial(open, "bytes", mode)
    with opened(buffering=0) as file:
        file.write(bytes(range(6)))

        def read(sample):
            file.seek(sample)
            both.wait(60)
            return os.read(file.fileno(), 1)[0]

        words = ["loader=pipeline", "loader.workers=2", "loader.batch_size=3"]
        with dlexp.batches(words, dataset=Calling(read)) as batches:
            assert torch.cat([batch["data"] for batch in batches]).tolist() == list(range(6))


@pytest.mark.parametrize("mode", ["w", "w+", "a", "a+"])
def test_workers_lose_no_line_of_a_log_or_of_the_output(mode, capfd):
    with open("log", mode, buffering=1) as log:
        log.write("start\n")

        def write(sample):
            os.write(1, b"%d\n" % sample)  # pytest has put a temporary file there
            return log.write(f"{sample}\n")

        words = ["loader=pipeline", "loader.workers=2", "loader.batch_size=3"]
        with dlexp.batches(words, dataset=Calling(write)) as batches:
            list(batches)
        log.write("end\n")
    assert sorted(Path("log").read_text().split()) == [*"012345", "end", "start"]
    assert sorted(capfd.readouterr().out.split()) == [*"012345"]


def test_the_pipelines_workers_collate_outside_dev_shm():
    def collate(samples):
        return default_collate(samples).is_shared()

    dataset = Calling(np.atleast_1d)
    with dlexp.batches(["loader=pipeline"], dataset=dataset, collate_fn=collate) as batches:
        assert [batch["data"] for batch in batches] == [False]


class Scaling(Calling):
    def __init__(self, factor):
        super().__init__(lambda sample: 1)
        self.factor = factor

    def collate_fn(self, samples):
        return torch.tensor(samples) * self.factor


def test_a_datasets_collate_fn_is_found_inside_torchs_wrappers():
    def values(dataset, **objects):
        with dlexp.batches(["loader.workers=0"], dataset=dataset, **objects) as batches:
            return next(iter(batches))["data"].unique().tolist()

    assert values(Subset(ConcatDataset([Subset(Scaling(2), [0]), Scaling(2)]), [0, 3])) == [2]
    for other in (Scaling(3), Calling(lambda sample: 1)):
        mixed = ConcatDataset([Scaling(2), other])
        with pytest.raises(dlexp.DlexpError, match="Parts 0 and 1 of the ConcatDataset differ"):
            values(mixed)
        assert values(mixed, collate_fn=default_collate) == [1]


def test_batches_arrive_as_they_were_made_and_are_never_overwritten():
    def collate(samples):
        first = samples[0]
        images = torch.arange(60_000.0).view(2, 3, 100, 100) + first
        return {
            "channels_last": images.contiguous(memory_format=torch.channels_last),
            "strided": images[..., ::2],
            "bfloat16": images.bfloat16(),
            "arrays": [np.full(70_001, first, np.uint8), np.asfortranarray(images[0].numpy())],
            "empty": torch.zeros(0, 4),
        }

    words = ["loader=pipeline", "loader.workers=1", "loader.batch_size=1"]
    socket.setdefaulttimeout(30)  # which would make a connection non-blocking
    try:
        with dlexp.batches(words, dataset=Calling(int, 30), collate_fn=collate) as batches:
            kept = {n: batch["data"] for n, batch in enumerate(batches) if n % 7 == 0}
    finally:
        socket.setdefaulttimeout(None)
    torch.testing.assert_close(kept, {n: collate([n]) for n in kept}, rtol=0, atol=0)
    assert kept[7]["channels_last"].is_contiguous(memory_format=torch.channels_last)


def test_a_killed_worker_is_named_and_the_next_pass_has_new_ones():
    def fatal(sample):
        if sample == 4 and not os.path.exists("killed"):
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return sample

    words = ["loader=pipeline", "loader.batch_size=1"]
    with dlexp.batches(words, dataset=Calling(fatal)) as batches:
        with pytest.raises(dlexp.DlexpError, match="killed by SIGKILL"):
            list(batches)
        batches.set_epoch(1)
        assert len(list(batches)) == 6


def test_a_worker_that_cannot_set_itself_up_says_why(numbered, monkeypatch):
    def connect(store, trainer=os.getpid()):  # noqa: B008
        if os.getpid() != trainer:
            raise ConnectionError("the server takes one client")

    monkeypatch.setattr(Folder, "connect", connect)
    with pytest.raises(dlexp.DlexpError, match="takes one client"):
        whole_epoch(f"dataset.path={numbered}", "loader=pipeline", "loader.processes=1")


@pytest.mark.slow
def test_a_worker_that_freezes_in_the_middle_of_an_answer_is_a_stall(monkeypatch):
    monkeypatch.setattr(Lender, "send", lambda end, _: os.write(end._connection.fileno(), b"\0"))
    words = ["loader=pipeline", "loader.workers=1", "stall_timeout_s=0.1"]
    with dlexp.batches(words, dataset=Calling(int)) as batches, pytest.raises(StallError):
        list(batches)


@pytest.mark.parametrize("loader", ["torch", "pipeline"])
def test_workers_turn_off_the_threads_of_tokenizers(monkeypatch, loader):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    tokenizer = Tokenizer(WordLevel({"a": 0}, unk_token="a"))
    tokenizer.encode_batch(["a"] * 100)  # this starts a pool of threads, which a fork lacks
    dataset = Calling(lambda sample: len(tokenizer.encode_batch(["a"] * 100)))
    with dlexp.batches([f"loader={loader}", "stall_timeout_s=20"], dataset=dataset) as batches:
        assert next(iter(batches))["data"].tolist() == [100] * 6
    assert os.environ["TOKENIZERS_PARALLELISM"] == "true"


SPAWNED_RANK = """
import os, torch, dlexp

class Data:
    level = 0
    def __len__(self): return 2
    def __getitem__(self, sample): return torch.tensor([self.level, os.getpid()])

def train(rank):
    with dlexp.batches(["loader=pipeline", "loader.workers=1"], dataset=Data()) as batches:
        for Data.level in (1, 2):
            (batch,) = batches
            assert batch["data"][0, 0] == Data.level and batch["data"][0, 1] != os.getpid()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, daemon=True)
"""


@pytest.mark.slow
def test_a_rank_that_was_spawned_has_workers_for_the_scripts_own_classes():
    done = run_script(SPAWNED_RANK)
    assert (done.returncode, done.stderr) == (0, "")


UNGUARDED = """
import os, torch, dlexp, settings
from dlexp.runtime import forking

print("the script runs")
forking.claim("obstore")

class Scale:
    factor = 1
    def __call__(self, image):
        return torch.tensor([self.factor, settings.level(), os.getpid()])

scale, words = Scale(), ["dataset.path={path}", "dataset.decoder=pillow", "loader.batch_size=10"]
words += ["loader=pipeline", "loader.workers=1", "loader.decoded_cache=memory"]
with dlexp.batches(words, transform=lambda image: scale(image)) as batches:
    workers = set()
    for epoch in range(3):
        next(iter(batches))
        Scale.factor = settings.LEVEL = epoch
        rows = torch.cat([batch["image"] for batch in batches])
        assert len(rows) == 50 and rows[:, :2].unique().tolist() == [epoch], rows
        workers |= set(rows[:, 2].tolist())
assert len(workers) == 1 and os.getpid() not in workers
"""


def run_script(text):
    Path("script.py").write_text(text)
    return subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=240
    )


@pytest.mark.slow
def test_a_script_without_a_guard_works_where_forking_is_unsafe(numbered):
    Path("settings.py").write_text("LEVEL = 0\ndef level(): return LEVEL\n")
    done = run_script(UNGUARDED.format(path=numbered))
    assert (done.returncode, done.stdout, done.stderr) == (0, "the script runs\n", "")


OPEN_AT_EXIT = """
import dlexp
from tests.user_code import Stuck

passes = []
for mode in ("loader=torch", "loader=pipeline", "loader=pipeline dataset.thread_safe=true"):
    words = [*mode.split(), "loader.workers=1", "loader.batch_size=1"]
    passes.append(iter(dlexp.batches(words, dataset=Stuck(bad=2))))
    next(passes[-1])
"""


@pytest.mark.slow
def test_a_program_that_ends_with_passes_open_exits_quietly():
    done = run_script(OPEN_AT_EXIT)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_signal_that_the_trainer_handles_does_not_end_its_workers(numbered):
    words = [f"dataset.path={numbered}", "loader=pipeline", "dataset.decoder=pillow"]
    before = signal.signal(signal.SIGTERM, lambda *_: Path("handled").touch())
    try:
        with dlexp.batches([*words, "loader.batch_size=2"], transform=process_id) as batches:
            remaining = iter(batches)
            os.kill(int(next(remaining)["image"][0]), signal.SIGTERM)
            assert len(list(remaining)) == 24 and not Path("handled").exists()
    finally:
        signal.signal(signal.SIGTERM, before)


def test_kept_batches_hold_no_files_open(numbered):
    words = [f"dataset.path={numbered}", "loader=pipeline", "loader.batch_size=2"]
    with dlexp.batches(words, transform=lambda image: torch.ones(20_000)) as batches:
        list(batches)
        before = len(os.listdir("/dev/fd"))
        kept = list(batches)
        assert len(os.listdir("/dev/fd")) < before + 5
    assert all(batch["image"].all() for batch in kept)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", ["loader=torch", "loader=pipeline", "loader=pipeline dataset.thread_safe=true"]
)
def test_a_batch_whose_samples_keep_finishing_is_no_stall(mode):
    words = [*mode.split(), "loader.workers=1", "stall_timeout_s=1"]
    with dlexp.batches(words, dataset=Squares(54, pause=0.05)) as batches:
        assert [len(batch["id"]) for batch in batches] == [54]


def test_a_wait_counts_neither_suspended_time_nor_time_with_progress(monkeypatch):
    now, slices = [0.0], []
    monkeypatch.setattr(clock, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def ready(seconds):
        slices.append(seconds)
        now[0] += 3600 if len(slices) == 2 else seconds
        if len(slices) == 10:
            heartbeat.beat()

    assert not patience.wait_for(ready, 5)
    assert sum(slices[10:]) == 5
