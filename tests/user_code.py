"""Datasets as users write them."""

import json
import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


class Squares:
    def __init__(self, count=20, bad=None, pause=0.0, fatal=None):
        self.count, self.bad, self.pause, self.fatal = count, bad, pause, fatal

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        if n == self.bad:
            raise ValueError("no such square")
        if n == self.fatal:
            os._exit(1)
        time.sleep(self.pause)
        return {"square": n * n, "pid": os.getpid(), "noise": torch.rand(()), "name": f"s{n}"}


def thread_names(samples):
    return [threading.current_thread().name for _ in samples]


class Stream(IterableDataset):
    def __init__(self, count=20, sharded=True):
        self.count, self.sharded = count, sharded

    def __iter__(self):
        info = get_worker_info()
        if info and info.dataset.sharded:
            return iter(range(info.id, self.count, info.num_workers))
        return iter(range(self.count))


class SizedStream(Stream):
    def __len__(self):
        return self.count


def noting(folder, failing_node=None, slow_rank=None, hold_after=None):
    """A step that writes down the ids that it was given, apart from dlexp's own audit.

    With `hold_after`, the first step that finds that many written down never ends.
    """
    rank = int(os.environ.get("RANK", 0))
    assert os.environ.get("GROUP_RANK") != str(failing_node), "this node is unwell"

    def step(batch):
        time.sleep(0.3 * (rank == slow_rank))
        if hold_after and rank == 0 and not os.path.exists(f"{folder}/held"):
            written = sum(len(file.read_text().split()) for file in Path(folder).glob("*.ids"))
            if written >= hold_after:
                Path(folder, "held").touch()
                time.sleep(600)
        with open(f"{folder}/{rank}.ids", "a") as file:
            print(*batch["id"].tolist(), file=file)

    return step


def augment(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


class Augmented(Squares):
    def __getitem__(self, n):
        augment(self.pause)
        return n


def heavy_transform(image):
    augment(0.008)
    return torch.zeros(3, 8, 8)


def draws():
    """One number from each global generator: torch's, Python's and NumPy's."""
    return torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])


def drawing_transform(image):
    return draws()


def torch_transform(image):
    """Draws in the ways that torchvision's transforms do."""
    beta = torch.distributions.Beta(1.0, 1.0).sample()
    parts = [torch.rand(1), torch.empty(1).uniform_(), torch.randint(1 << 20, (1,)), beta[None]]
    return torch.cat([*parts, torch.randperm(9), torch.randn_like(torch.ones(1))])


class Draws:
    """Each sample holds what its constructor drew, and then what it drew itself."""

    def __init__(self):
        self.made = draws()

    def __len__(self):
        return 8

    def __getitem__(self, n):
        return torch.cat([self.made, draws()])


class DrawStream(IterableDataset):
    def __init__(self):
        self.made = draws()

    def __iter__(self):
        return (torch.cat([self.made, draws()]) for _ in range(4))


def drawing_step(folder):
    """Writes down a model's first weights, and then the numbers of each step."""
    weights = draws().tolist()

    def step(batch):
        with open(f"{folder}/{os.environ.get('RANK', 0)}.jsonl", "a") as file:
            print(json.dumps([weights, draws().tolist(), batch["data"].tolist()]), file=file)

    return step


class Holes(Squares):
    def __getitem__(self, n):
        return None if n == self.bad else n


class Large(Squares):
    def __getitem__(self, n):
        return torch.ones(3, 448, 448)


class Stuck(Squares):
    """Never returns sample `bad`. It first writes its process's id into `file`."""

    def __init__(self, file=os.devnull, **options):
        super().__init__(**options)
        self.file = file

    def __getitem__(self, n):
        if n == self.bad:
            Path(self.file).write_text(str(os.getpid()))
            time.sleep(600)
        return torch.tensor(n)


def never_ready(**options):
    time.sleep(600)


def leaking(password, **options):
    raise ValueError(f"the server refused {password} with {options}")


class Leaking(Squares):
    def __init__(self, api_key):
        super().__init__()
        self.api_key = api_key

    def __getitem__(self, n):
        raise PermissionError(13, f"Bearer {self.api_key} has expired")


class SlowToStart(IterableDataset):
    """Sleeps while it sets up, and then only computes."""

    def __init__(self, setup_s, pause):
        self.setup_s, self.pause = setup_s, pause

    def __iter__(self):
        time.sleep(self.setup_s)
        while True:
            augment(self.pause)
            yield 0


def touching(file):
    return lambda batch: os.utime(file, (1, 1))


class Noisy:
    """Each sample is its number and a draw of its own. Each that is read is noted in `log`."""

    def __init__(self, count, bad=(), log=None):
        self.count, self.bad, self.log = count, set(bad), log

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        if self.log is not None:
            self.log.append(n)
        if n in self.bad:
            raise ValueError("a bad sample")
        return torch.tensor([n, torch.rand(()).item()])


def make_batches(path, batch_size, epoch, rank, world_size, fault=None):
    """A loader of the user's own over a folder of images, which reads none of them."""
    ids = np.arange(len(list(Path(path).rglob("*.jpg"))))
    ids = {"lost": ids[:-1], "twice": np.append(ids, 0)}.get(fault, ids)
    ids = np.roll(ids, epoch) if fault == "unsharded" else ids[rank::world_size]
    for at in range(0, len(ids), batch_size):
        part = ids[at : at + batch_size]
        yield (["text"] * len(part), np.ones((len(part), 3))) if fault == "bare" else {"id": part}


def make_other_batches(count):
    return [{"id": torch.tensor([n])} for n in range(count)]


def held(folder, name):
    """A step that says that it has begun, and waits until it is let go."""

    def step(batch):
        Path(folder, f"{name} began").touch()
        while not Path(folder, f"{name} may go on").exists():
            time.sleep(0.05)

    return step
