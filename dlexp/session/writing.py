"""The two commands that write data: `generate` and `pack`."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np

from dlexp.config.jobs import Command, Job
from dlexp.contracts import Experiment, Ranges, Store
from dlexp.demo.shards import pack as write_shards
from dlexp.errors import UsageError
from dlexp.results.console import Screen
from dlexp.runner.plan import ids_of, select
from dlexp.runner.process import Supervisor
from dlexp.session.data import Progress, ensure_synthetic, open_origin, refuse_writing_into, shown
from dlexp.session.signals import deferred_signals


def _in_a_child(job: Job, screen: Screen, *call: Any) -> int:
    with deferred_signals() as check, screen.working():
        return int(Supervisor(screen.progress, check, env=job.env).call(*call))


def _say_how(words: list[str], screen: Screen) -> None:
    screen.say(f"Measure them with: {shlex.join(['python', '-m', 'dlexp', *words])}")


def generate(command: Command, screen: Screen) -> None:
    for job in command.jobs:
        dataset = job.experiment.dataset
        if dataset.synthetic is None:
            raise UsageError("This dataset has no synthetic data.")
        if dataset.limit is not None:
            raise UsageError(
                f"To choose how much is written, set dataset.synthetic.count={dataset.limit}."
            )
        store = open_origin(job.experiment)
        written = _in_a_child(job, screen, ensure_synthetic, dataset.synthetic, store)
        screen.say(
            f"{store.where()} holds {len(dataset.synthetic.keys()):,} files; {written:,} are new."
        )
        _say_how(job.overrides, screen)


def _pack(link: Progress, experiment: Experiment, source: Store, target: Store, size: float) -> int:
    dataset, seed = experiment.dataset, experiment.seed
    link.begin("listing")
    index = dataset.index(source)
    every = np.arange(len(index.arrays["size"]))
    chosen = select(Ranges(every, every + 1), dataset.limit, dataset.subset, seed)
    ids = ids_of(experiment.sampler.order(chosen, seed, 0)).tolist()
    return write_shards(source, index, ids, target, size, shown(link, "packing"))


def pack(source: Job, target: Job, shard_mb: float, screen: Screen) -> None:
    """Each job's `dataset.path` names one side."""
    if source.experiment.dataset.encoding != "images":
        raise UsageError("pack reads image folders. Leave dataset out.")
    stores = [
        job.experiment.storage.open(job.experiment.dataset.path or "") for job in (source, target)
    ]
    place = stores[1].local_path("")
    refuse_writing_into(stores[0], Path(place) if place else None)
    if f"{stores[1].where()}/".startswith(f"{stores[0].where()}/"):
        raise UsageError("The target lies inside the dataset, and dlexp never writes into one.")
    count = _in_a_child(source, screen, _pack, source.experiment, *stores, shard_mb * 1e6)
    screen.say(f"Wrote {count:,} shard(s) to {stores[1].where()}.")
    places = [word for word in target.overrides if word.startswith(("storage", "dataset.path"))]
    _say_how(["dataset=shards", *places], screen)
