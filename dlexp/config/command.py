"""A validated job, and the command that holds one or more of them."""

import copy
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, read_write

from dlexp.config.build import build
from dlexp.config.compose import resolve
from dlexp.config.flags import config_flags
from dlexp.contracts import Experiment
from dlexp.errors import UsageError
from dlexp.runtime.host import auto_workers
from dlexp.runtime.secrets import redact, redact_override

CONFIG_FILE = ".hydra/config.yaml"


@dataclass(frozen=True)
class Job:
    """One combination of options, validated and ready to run."""

    name: str
    experiment: Experiment
    config: dict[str, Any]
    """Every key as it is used, as plain data."""
    options: dict[str, str]
    """The name of the option of each group."""
    overrides: list[str]
    """The overrides that were typed for this job, with secrets masked."""
    folder: Path
    env: dict[str, str]
    notes: list[str]
    refusal: str | None
    """The reason why this job cannot run, in a sweep whose other jobs can. It is None otherwise."""
    asked: dict[str, Any]
    """The config before this machine filled in any `auto`."""
    origin: int = 0
    """The position, in its command, of the job that this one was derived from."""
    extra: tuple[str, ...] = ()
    """The overrides that were added to that job."""
    changes: tuple[tuple[str, Any], ...] = ()
    """The values that were then set. Other nodes rebuild the job from these three fields."""
    composed: DictConfig | None = field(default=None, repr=False, compare=False)
    """The config as Hydra composed it, for Hydra's callbacks and launcher."""

    @property
    def workdir(self) -> Path | None:
        """The folder that the ranks change to, if `hydra.job.chdir` is set."""
        return self.folder if self.composed and self.composed.hydra.job.chdir else None

    def sharing(self, ranks: int, cpus: int | None = None) -> "Job":
        """Return this job with `loader.workers=auto` set to one rank's share of the CPUs."""
        if self.asked["loader"].get("workers", "auto") != "auto":
            return self
        config = _with(self.config, "loader.workers", auto_workers(ranks, cpus))
        return replace(self, experiment=build(Experiment, config), config=config)

    def changed(self, key: str, value: object, folder: Path) -> "Job":
        """Return a new job in `folder`, with another value for one key, and named after it."""
        return replace(
            self.with_values({key: value}),
            name=f"{self.name} {key}={value}",
            overrides=[*self.overrides, f"{key}={value}"],
            folder=folder,
        )

    def with_values(self, values: Mapping[str, object]) -> "Job":
        """Return this job under the same name, with other values for some keys."""
        config, asked = self.config, self.asked
        for key, value in values.items():
            config, asked = _with(config, key, value), _with(asked, key, value)
        changes = (*self.changes, *values.items())
        experiment = build(Experiment, config)
        return replace(self, experiment=experiment, config=config, asked=asked, changes=changes)

    def save_config(self) -> None:
        _write_yaml(self.folder / CONFIG_FILE, self.config)
        _write_yaml(self.folder / ".hydra/overrides.yaml", self.overrides)


def _with(config: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    name, dot, rest = key.partition(".")
    return config | {name: _with(config.get(name) or {}, rest, value) if dot else value}


@dataclass(frozen=True)
class Command:
    """A parsed command line, which holds one job or the jobs of a sweep."""

    jobs: list[Job]
    sweep: bool
    folder: Path
    words: Sequence[str] = field(repr=False)
    """The overrides as they were typed, secrets included."""
    config_dir: str | os.PathLike[str] | None
    config_name: str
    resume: bool = False
    optimiser: tuple[DictConfig, list[str]] | None = None
    """Hydra's config and the overrides that Optuna chooses among. Only an Optuna sweep has these.
    """
    verb: str | None = None
    only: int | None = None
    """The one job that this allocation runs. The process that submitted it handles the rest."""
    variants: dict[tuple[str, ...], Job] = field(default_factory=dict, repr=False)
    """The jobs that `jobs.variant` has composed so far, by their further overrides."""

    @property
    def launcher(self) -> dict[str, Any] | None:
        """The settings of submitit, or None if this process runs the jobs itself."""
        config = self.jobs[0].composed
        if self.only is not None or not config or "submitit_folder" not in config.hydra.launcher:
            return None
        config = copy.deepcopy(config)
        with read_write(config.hydra):
            config.hydra.sweep.dir = str(self.folder)
        return dict(resolve(config, "hydra.launcher"))

    def as_typed(self) -> str:
        """Return the command line that repeats it, without secrets and without its folder."""
        words = ["python", "-m", "dlexp", *filter(None, [self.verb]), *["--multirun"] * self.sweep]
        words += config_flags(self.config_dir, self.config_name)
        own = [word for word in self.words if not word.startswith(("hydra.run.", "hydra.sweep."))]
        if self.optimiser:
            own += ["hydra/sweeper=optuna", *self.optimiser[1]]
        return shlex.join([*words, *map(redact_override, own)])

    def save_config(self, jobs: Sequence[Job]) -> None:
        """Write a sweep's multirun.yaml. It lists `jobs`, which a study may add to as it goes."""
        if self.sweep and self.only is None:
            each = {os.path.relpath(job.folder, self.folder): job.overrides for job in jobs}
            typed = {
                "overrides": [*map(redact_override, self.words)],
                "config_name": self.config_name,
                "config_dir": self.config_dir and os.path.abspath(self.config_dir),
            }
            _write_yaml(self.folder / "multirun.yaml", typed | {"jobs": each})


def _write_yaml(path: Path, value: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(redact(value), sort_keys=False, allow_unicode=True)
        (partial := path.with_suffix(".partial")).write_text(text, "utf-8")
        partial.replace(path)  # another job of the sweep may be reading it
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Run in another folder, or set hydra.run.dir "
            "(hydra.sweep.dir for a sweep)."
        ) from None
