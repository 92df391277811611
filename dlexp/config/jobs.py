"""Expand a command into validated jobs, before any of them runs."""

import copy
import itertools
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from hydra.types import RunMode
from omegaconf import DictConfig, read_write

from dlexp.config.build import build, dump, nested_base, part_class
from dlexp.config.compose import AXES, Composer, resolve
from dlexp.config.overrides import Setting, offers_choice, parse
from dlexp.contracts import Dataset, Experiment, Step
from dlexp.errors import UsageError
from dlexp.runtime.host import auto_workers
from dlexp.runtime.secrets import MASK, learn_from_environment, redact, redact_override

CONFIG_FILE = ".hydra/config.yaml"


@dataclass(frozen=True)
class Job:
    name: str
    experiment: Experiment
    config: dict[str, Any]
    options: dict[str, str]
    overrides: list[str]
    folder: Path
    env: dict[str, str]
    notes: list[str]
    refusal: str | None
    """Why this combination cannot run, in a sweep where others can."""
    asked: dict[str, Any]
    """The config before this machine filled in any `auto`."""
    origin: int = 0
    extra: tuple[str, ...] = ()
    changes: tuple[tuple[str, Any], ...] = ()
    """More overrides and new values make this job of job `origin`. Other nodes get only those."""
    composed: DictConfig | None = field(default=None, repr=False, compare=False)
    """As Hydra has it, for its callbacks and its launcher."""

    @property
    def workdir(self) -> Path | None:
        """Where its ranks work, with `hydra.job.chdir`."""
        return self.folder if self.composed and self.composed.hydra.job.chdir else None

    def sharing(self, ranks: int, cpus: int | None = None) -> "Job":
        """With `loader.workers=auto` as one rank's share of the CPUs."""
        if self.asked["loader"].get("workers", "auto") != "auto":
            return self
        config = _with(self.config, "loader.workers", auto_workers(ranks, cpus))
        return replace(self, experiment=build(Experiment, config), config=config)

    def changed(self, key: str, value: object, folder: Path) -> "Job":
        """This job with another value for one key."""
        return replace(
            self.with_values({key: value}),
            name=f"{self.name} {key}={value}",
            overrides=[*self.overrides, f"{key}={value}"],
            folder=folder,
        )

    def with_values(self, values: Mapping[str, object]) -> "Job":
        """This job under its own name, with other values for some keys."""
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
    jobs: list[Job]
    sweep: bool
    folder: Path
    words: Sequence[str] = field(repr=False)
    """As typed, secrets included."""
    config_dir: str | os.PathLike[str] | None
    config_name: str
    resume: bool = False
    optimiser: tuple[DictConfig, list[str]] | None = None
    """With Optuna: Hydra's config, and the overrides that it is to choose from."""
    verb: str | None = None
    only: int | None = None
    """The one job that this allocation runs. Whoever submitted it does the rest of the sweep."""

    _variants: dict[tuple[str, ...], Job] = field(default_factory=dict, repr=False)

    def variant(self, words: Sequence[str], folder: Path) -> Job:
        """The one job with more overrides, just as if they were typed."""
        if (extra := tuple(words)) and extra not in self._variants:
            command = single([*self.words, *extra], self.config_dir, self.config_name)
            self._variants[extra] = command.jobs[0]
        return replace(self._variants.get(extra, self.jobs[0]), folder=folder, extra=extra)

    @property
    def launcher(self) -> dict[str, Any] | None:
        """submitit's settings, if it is to run the jobs."""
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
        if self.config_dir:
            words += ["--config-dir", os.path.abspath(self.config_dir)]
        if self.config_name != "config":
            words += ["--config-name", self.config_name]
        own = [word for word in self.words if not word.startswith(("hydra.run.", "hydra.sweep."))]
        if self.optimiser:
            own += ["hydra/sweeper=optuna", *self.optimiser[1]]
        return shlex.join([*words, *map(redact_override, own)])

    def save_config(self, jobs: Sequence[Job]) -> None:
        """`jobs` are those that run, which a study chooses as it goes."""
        if self.sweep and self.only is None:
            each = {os.path.relpath(job.folder, self.folder): job.overrides for job in jobs}
            typed = {
                "overrides": [*map(redact_override, self.words)],
                "config_name": self.config_name,
            }
            typed["config_dir"] = self.config_dir and os.path.abspath(self.config_dir)  # type: ignore[assignment]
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


def expand(
    words: Sequence[str],
    sweep: bool = False,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    to_train: bool = False,
) -> Command:
    """Return the command's jobs. With `to_train`, a `dataset.path` drops `dataset.synthetic`."""
    if isinstance(words, str):
        raise UsageError(f"Give the overrides as a list: {words.split()}.")
    learn_from_environment()
    composer = Composer(config_dir, config_name)
    if "hydra/sweeper=optuna" in words:
        return _optimised(words, composer, config_dir, config_name)

    def axes_of(words: Sequence[str], sweep: bool) -> dict[str, list[Setting]]:
        parsed = (parse(word, sweep, composer.is_group) for word in words)
        return {settings[0].key: settings for settings in parsed}  # the last one wins

    # Only the composed config says whether a preset makes this a sweep.
    typed = axes_of(
        words, sweep or any(word.lstrip("+").startswith("experiment=") for word in words)
    )
    first = composer.compose([settings[0].override for settings in typed.values()])
    sweep = sweep or first.hydra.mode == RunMode.MULTIRUN
    preset = _swept_by_preset(first) if sweep else []
    axes = axes_of([*preset, *words], sweep)

    combinations = list(itertools.product(*axes.values()))
    configs = [
        composer.compose([setting.override for setting in settings]) if sweep else first
        for settings in combinations
    ]
    if sweep and any(_swept_by_preset(config) != preset for config in configs):
        raise UsageError("These experiments sweep different things. Run them one at a time.")
    lacking = [{key for key in axes if _lacks(config, key)} for config in configs]
    nowhere = set.intersection(*lacking)  # these stay in, to be refused as unknown

    folder = _folder(resolve(first, "hydra.sweep.dir" if sweep else "hydra.run.dir"))
    varied = {key for key, settings in axes.items() if len(settings) > 1}
    jobs: dict[tuple[Setting, ...], Job] = {}
    for settings, config, lacks in zip(combinations, configs, lacking, strict=True):
        kept = tuple(setting for setting in settings if setting.key not in lacks - nowhere)
        if kept not in jobs:
            place = (
                folder / str(resolve(config, "hydra.sweep.subdir", len(jobs))) if sweep else folder
            )
            job = _job(config, kept, sorted(lacks - nowhere), varied, place, to_train)
            notes = composer.notes(config)
            for note in notes if to_train else ():  # training has no result that would show them
                logging.getLogger("dlexp").warning(note)
            jobs[kept] = replace(job, origin=len(jobs), notes=[*notes, *job.notes])
    return _checked(Command(list(jobs.values()), sweep, folder, words, config_dir, config_name))


def _optimised(
    words: Sequence[str],
    composer: Composer,
    config_dir: str | os.PathLike[str] | None,
    config_name: str,
) -> Command:
    """Its one job is without the overrides that offer a choice."""
    theirs = [
        word for word in words if word.lstrip("+").startswith(("hydra/sweeper", "hydra.sweeper"))
    ]
    space = [word for word in words if word not in theirs and offers_choice(word)]
    fixed = [word for word in words if word not in (*theirs, *space)]
    places = [
        parse(w, False, composer.is_group)[0].override for w in fixed if w.startswith("hydra.")
    ]
    ours = ["hydra.sweeper.direction=maximize", "hydra.sweeper.max_failure_rate=1.0"]
    if any(word.startswith("hydra/launcher=submitit") for word in fixed):
        raise UsageError("Optuna chooses each job by the last one, so it takes no launcher.")
    settings = composer.compose([*ours, *theirs, *places])
    if not space and not settings.hydra.sweeper.params:
        raise UsageError("Optuna needs a choice, such as 'loader.workers=range(1,16)'.")
    folder = _folder(resolve(settings, "hydra.sweep.dir"))
    with read_write(settings.hydra):
        settings.hydra.sweep.dir = str(folder)
    command = single(fixed, config_dir, config_name)
    return replace(command, sweep=True, folder=folder, optimiser=(settings, space))


def _folder(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _swept_by_preset(config: DictConfig) -> list[str]:
    return [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]


def _lacks(config: DictConfig, key: str) -> bool:
    """Whether `key` belongs to an axis whose chosen option does not have it."""
    axis, *rest = key.split(".")
    base = nested_base(Experiment, axis) if axis in AXES and rest else None
    if base is None or rest[0] == "_target_" or axis not in config:
        return False
    target = {"_target_": config[axis]["_target_"]} if "_target_" in config[axis] else {}
    return rest[0] not in part_class(base, target, axis).model_fields


def _job(
    composed: DictConfig,
    settings: Sequence[Setting],
    lacks: list[str],
    varied: set[str],
    folder: Path,
    to_train: bool,
) -> Job:
    options = {axis: str(composed.hydra.runtime.choices.get(axis)) for axis in AXES}
    config = resolve(composed)
    if to_train and isinstance(config["dataset"], dict) and config["dataset"].get("path"):
        config["dataset"]["synthetic"] = None  # building it would import its generator
    if composed.hydra.job.chdir:
        _anchor(config)
    notes = []
    for key in lacks:
        axis, name = key.split(".")[:2]
        config[axis].pop(name, None)
        notes.append(f"{axis}={options[axis]} has no {key}, so it ran without it.")
    if isinstance(loader := config.get("loader"), dict) and loader.get("batch_size") == "auto":
        step, dataset = build(Step, config.get("step"), "step"), config.get("dataset")  # type: ignore[type-abstract]
        usual = part_class(Dataset, dataset, "dataset").batch_size  # type: ignore[type-abstract]
        loader["batch_size"] = step.usual_batch_size() or usual
    experiment = build(Experiment, config)
    try:
        experiment.check()
        refusal = None
    except UsageError as error:
        refusal = str(error)
    # Only now have the parts declared their secrets.
    settings = [setting._replace(label=redact_override(setting.label)) for setting in settings]
    return Job(
        name=_name(settings, varied),
        experiment=experiment,
        config=dump(experiment, config),
        options=options,
        overrides=[s.label for s in settings if not s.key.startswith("hydra")],
        folder=folder,
        env={key: str(value) for key, value in resolve(composed, "hydra.job.env_set").items()},
        notes=notes,
        refusal=refusal,
        asked=config,
        composed=composed,
    )


def _anchor(config: dict[str, Any]) -> None:
    """Make absolute the files that a rank opens by name, since it will be in another folder."""
    for axis, key in (("sampler", "weights"), ("dataset", "tokenizer"), ("storage", "token")):
        if isinstance(path := config[axis].get(key), str) and os.path.exists(path):
            config[axis][key] = os.path.abspath(path)


def _name(settings: Sequence[Setting], varied: set[str]) -> str:
    """What varies in the sweep, or else what was typed. Masked values are told apart by number."""
    swept = [
        f"{setting.label}#{setting.number}" if MASK in setting.label else setting.label
        for setting in settings
        if setting.key in varied
    ]
    typed = [s.label for s in settings if not s.key.startswith(("hydra", "tracking."))]
    return " ".join(swept or typed) or "defaults"


def _checked(command: Command) -> Command:
    if all(job.refusal for job in command.jobs):
        raise UsageError(command.jobs[0].refusal)
    if not command.sweep and command.launcher:
        raise UsageError("A launcher runs the jobs of a sweep. Add --multirun, also for one job.")
    if len({job.folder for job in command.jobs}) < len(command.jobs):
        raise UsageError(
            "hydra.sweep.subdir gives several jobs one folder. Use ${hydra.job.num} in it."
        )
    return command


def single(
    words: Sequence[str],
    config_dir: str | os.PathLike[str] | None,
    config_name: str,
    to_train: bool = False,
) -> Command:
    command = expand(words, False, config_dir, config_name, to_train)
    if command.sweep:
        raise UsageError("This experiment is a sweep. Run it with dlexp.sweep or python -m dlexp.")
    return command
