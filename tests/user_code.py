"""Datasets as users write them."""

import os
import threading
import time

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


def noting(folder, failing_node=None, slow_rank=None):
    """A step that writes down the ids that it was given, apart from dlexp's own audit."""
    rank = int(os.environ.get("RANK", 0))
    assert os.environ.get("GROUP_RANK") != str(failing_node), "this node is unwell"

    def step(batch):
        time.sleep(0.3 * (rank == slow_rank))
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
