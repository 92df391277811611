"""Read what a script's processes have logged. `attached.log` names the files."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dlexp.runtime.secrets import redact, redact_foreign
from dlexp.watching.attached import log


@dataclass
class Pass:
    """One rank's pass over one loader."""

    event: dict[str, Any]
    marks: list[list[float]] = field(default_factory=list)
    """For each request: when it was made, when it was answered, and its rows, or 0 at the end."""
    waits: list[float] = field(default_factory=list)
    """The wait for each batch. The first includes starting the pass."""
    steps: list[float] = field(default_factory=list)
    ending_s: float = 0
    """The wait for the request that ended the pass."""

    @property
    def samples(self) -> int:
        return int(sum(mark[2] for mark in self.marks))

    @property
    def seconds(self) -> float:
        return sum(self.waits) + sum(self.steps) + self.ending_s


@dataclass
class Loader:
    """The passes of one loader, by rank."""

    key: str
    ranks: dict[int, list[Pass]] = field(default_factory=lambda: defaultdict(list))
    profiles: dict[int, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))
    """The totals of each `attached.fetching.Profile`, by rank."""

    @property
    def passes(self) -> list[Pass]:
        return [one for passes in self.ranks.values() for one in passes]


@dataclass
class Logs:
    loaders: list[Loader]
    """The loaders, in the order of their first use."""
    notes: list[str]
    warnings: list[str]


def read_logs(folder: Path) -> Logs:
    logs, passes = Logs([], [], []), []
    for file in sorted(folder.glob("*.log")):
        passes += _passes(file, logs)
    loaders: dict[str, Loader] = {}
    for one in sorted((p for p in passes if p.waits), key=lambda p: p.marks[0][0]):
        key = one.event["loader"]
        loaders.setdefault(key, Loader(key)).ranks[one.event["rank"]].append(one)
    _add_profiles(folder, passes, loaders)
    for loader in loaders.values():
        for own in loader.ranks.values():  # a peek at one batch does not count as an epoch
            own[:] = [one for one in own if one.steps] or own
    notes, warnings = (map(redact_foreign, texts) for texts in (logs.notes, logs.warnings))
    return Logs([*loaders.values()], [*dict.fromkeys(notes)], [*dict.fromkeys(warnings)])


def _passes(file: Path, logs: Logs) -> list[Pass]:
    passes: dict[int, Pass] = {}
    with file.open("rb") as lines:
        for line in lines:
            try:
                entry = json.loads(line)
                if isinstance(entry, list):
                    passes[entry[0]].marks.append(entry[1:])
                elif "pass" in entry:
                    passes[entry["pass"]] = Pass(entry | {"where": redact(entry["where"])})
                else:
                    logs.notes += filter(None, [entry.get("notes")])
                    logs.warnings += filter(None, [entry.get("warnings")])
            except (ValueError, KeyError):
                logs.warnings.append("The record has a gap, and ends there. Was TMPDIR full?")
                break
    used = [one for one in passes.values() if one.marks]
    spans = np.array([(one.event["began"], one.marks[-1][1]) for one in used])
    for one in used:
        _time(one, spans)
    return list(passes.values())


def _time(one: Pass, spans: Any) -> None:
    """Fill in the waits and steps.

    Another pass within a step, such as validation, is subtracted.
    """
    asked, arrived, rows = np.array(one.marks).T
    count = int(np.argmin(np.append(rows, 0) > 0))
    waits = arrived - asked
    waits[0] += one.event["ready"] - one.event["began"]
    steps = (asked[1:] - arrived[:-1])[:count]
    for began, ended in spans[(spans[:, 0] > arrived[0]) & (spans[:, 1] < asked[-1])]:
        step = arrived.searchsorted(began) - 1
        if step < len(steps) and ended <= asked[step + 1]:
            steps[step] = max(steps[step] - (ended - began), 0)
    one.waits, one.steps = waits[:count].tolist(), steps.tolist()
    one.ending_s = float(waits[count : count + 1].sum())


def _add_profiles(folder: Path, passes: list[Pass], loaders: dict[str, Loader]) -> None:
    """Give each profile to the loader that its process served.

    The system reuses process ids, so the pass that began nearest in time is chosen.
    """
    served = defaultdict(list)
    for event in (one.event for one in passes):
        served[event["process"], event["loader"]].append(event)
        for worker in event["workers"]:
            served[worker, None].append(event)
    for profile in map(log.read, folder.glob("*.costs")):
        if events := served[profile["process"], profile["loader"]]:
            event = min(events, key=lambda event: abs(event["began"] - profile["began"]))
            if event["loader"] in loaders:
                loaders[event["loader"]].profiles[event["rank"]].append(profile)
