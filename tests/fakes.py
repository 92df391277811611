"""Stand-ins for faults, and user code. Configs name them by `_target_`."""

import threading
import time
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from dlexp.batching import StackedRows
from dlexp.contracts import Context, Dataset, Device, Feed, Loader, Ranges, Read, Sampler, Task
from dlexp.devices.cpu import HostPort
from dlexp.index import Index, pack_keys
from dlexp.loaders.pipeline import Pipeline
from dlexp.storage.posix import Folder, Posix
from dlexp.tally import Tally


class FaultyLoader(Pipeline):
    """Loses or repeats sample 7, or ends the epoch after its first batch."""

    fault: Literal["drop", "repeat", "swap", "quit"]

    def open(self, work):
        return _FaultyFeed(super().open(work), self.fault)


@dataclass
class _FaultyFeed(Feed):
    feed: object
    fault: str

    def batches(self, epoch, tasks, tally):
        for batch in self.feed.batches(epoch, tasks, tally):
            rows = list(range(len(batch["id"])))
            if batch["id"][0] == 0:
                rows = (
                    rows[:7] + {"drop": [], "repeat": [7, 7], "swap": [6], "quit": [7]}[self.fault]
                )
            yield {name: column[rows] for name, column in batch.items()}
            if self.fault == "quit":
                return

    def close(self):
        self.feed.close()


class Hanging(Posix):
    """Never answers a read of sample 13."""

    def open(self, path, stall_timeout_s):
        return _HangingFolder(path)


class _HangingFolder(Folder):
    def read(self, read, into=None, tally=None):
        if read.key.endswith("013.jpg"):
            time.sleep(600)
        return super().read(read, into, tally)


class Watched(Posix):
    """Records the thread of each read in this process."""

    def open(self, path, stall_timeout_s):
        return _WatchedFolder(path)


READS = []


class _WatchedFolder(Folder):
    def read(self, read, into=None, tally=None):
        READS.append(threading.current_thread())
        return super().read(read, into, tally)


class Locked(Posix):
    """Has a secret under a name that does not say so, and gives it away in its error."""

    secret_keys: ClassVar = ("pin",)

    pin: str = ""

    def open(self, path, stall_timeout_s):
        return _LockedFolder(path, self.pin)


@dataclass(frozen=True)
class _LockedFolder(Folder):
    pin: str

    def list(self, ignore):
        raise RuntimeError(f"{self.pin} is not the PIN")


class CountingTokens(Posix):
    def open(self, path, stall_timeout_s):
        return _CountingFolder(path)


class _CountingFolder(Folder):
    def read(self, read, into=None, tally=None):
        tally.counts["tokens"] += 1
        return super().read(read, into, tally)


class Dwindling(Sampler):
    """Epoch n has the first rows only: one in n + 1."""

    def order(self, blocks, seed, epoch):
        return blocks.cut(0, blocks.rows // (epoch + 1))


class OwnLoader(Loader):
    """A user's loader, with one key of the pipeline's and not the others."""

    readers: int = 1

    def open(self, work):
        return Pipeline(workers=1, readers=self.readers, batch_size=self.batch_size).open(work)


class Table(Dataset):
    """Tasks of many rows, as row groups are: a file holds one byte per row."""

    def index(self, store):
        keys, sizes = zip(*sorted(store.list(lambda name: False)), strict=True)
        store.read(Read(keys[0], 0, 1), memoryview(bytearray(1)), Tally())  # all that a Store takes
        return Index({"offsets": np.cumsum([0, *sizes]), **pack_keys(keys)})

    def open(self, index, context: Context):
        return _TableSource(index)


@dataclass
class _TableSource:
    index: Index
    sample_bytes = 1

    @property
    def details(self):
        return {}

    def blocks(self):
        return Ranges(self.index.arrays["offsets"][:-1], self.index.arrays["offsets"][1:])

    def split(self, start, stop):
        return [Task(start, stop)]

    def reads(self, task):
        offsets = self.index.arrays["offsets"]
        file = int(offsets.searchsorted(task.start, "right")) - 1
        return [Read(self.index.key(file), task.start - int(offsets[file]), task.stop - task.start)]

    def decode(self, task, data, scope):
        value = scope.empty("value", (), np.uint8)
        value[:] = np.frombuffer(data[0], np.uint8)
        return {"id": np.arange(*task), "value": value}


def corner(image, pause=0.0):
    time.sleep(pause)
    return np.asarray(image)[:4, :4].transpose(2, 0, 1)


def whole(image):
    return np.asarray(image)


def half_precision(image):
    import torch

    return torch.tensor(corner(image), dtype=torch.bfloat16)


def torch_threads(image):
    import torch

    return np.array([torch.get_num_threads()])


def broken(image):
    raise ValueError("no such colour")


_HOARD = []


def greedy(image):
    """Holds 200 MB in each process that calls it, and burns 20 ms of CPU a call."""
    if not _HOARD:
        _HOARD.append(np.ones(200_000_000, np.uint8))
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        pass
    return corner(image)


class SlowLink(Device):
    """A stand-in for a device behind a link of 50 MB/s."""

    def open(self, place=None):
        return _SlowPort()


class _SlowPort(HostPort):
    def feed(self, batches, tally, finish=None):
        def moved(batch, tally):
            time.sleep(sum(value.nbytes for value in batch.values()) / 50e6)
            return finish(batch, tally) if finish else batch

        return super().feed(batches, tally, moved)


class Flaky(Device):
    """A stand-in for a device that now and then flips a value."""

    def open(self, place=None):
        port = _FlakyPort()
        port.details = {"device": "flaky"}
        return port


class _FlakyPort(HostPort):
    def feed(self, batches, tally, finish=None):
        for batch in super().feed(batches, tally, finish):
            batch["x" if "x" in batch else "image"].view(-1)[1000] += 1
            yield batch


class Boastful(Posix):
    def result_warnings(self, measured):
        yield "Believe me."

    def extra_figures(self, measured):
        return {"luck": float("inf")}


class Ragged(Table):
    """Row i is `value` ones, and a batch is padded."""

    def open(self, index, context):
        return _RaggedSource(index)


class _Padded(StackedRows):
    def collate(self, batch):
        longest = max(map(len, batch["ones"]))
        return batch | {"ones": [np.pad(row, (0, longest - len(row))) for row in batch["ones"]]}


class _RaggedSource(_TableSource):
    batching = _Padded()

    def decode(self, task, data, scope):
        return {"id": np.arange(*task), "ones": [np.ones(count) for count in data[0]]}


class Moody(Posix):
    """A read takes 30 ms. Sample 30 can stall, and reads can slow down from sample 40 on."""

    mood: Literal["steady", "stall", "slower"]

    def open(self, path, stall_timeout_s):
        folder = _MoodyFolder(path)
        object.__setattr__(folder, "mood", self.mood)
        return folder


class _MoodyFolder(Folder):
    def many_reader(self):
        return None

    def read(self, read, into=None, tally=None):
        sample = int(read.key[-7:-4])
        if self.mood == "stall" and sample == 30:
            time.sleep(2)
        time.sleep(0.15 if self.mood == "slower" and sample >= 40 else 0.03)
        return super().read(read, into, tally)
