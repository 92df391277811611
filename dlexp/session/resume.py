"""Resume an unfinished sweep, with the config values that it was started with."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dlexp.cluster.launch import Launch
from dlexp.config.command import CONFIG_FILE, Command, Job
from dlexp.config.jobs import expand
from dlexp.errors import UsageError, describe
from dlexp.results.finding import read_sweep
from dlexp.results.metrics import flatten
from dlexp.results.schema import FILE_NAME, Result, load
from dlexp.runtime.secrets import MASK, redact
from dlexp.session.released import release_of, released_defaults

CHECKPOINT = "checkpoint.json"
"""The file that holds an unfinished job's result as of its last complete repeat."""


def resumed(folder: Path, words: list[str], config_dir: str | None, config_name: str) -> Command:
    """Return the command that resumes a sweep.

    Args:
        folder: The sweep's folder.
        words: The overrides that the user typed. If there are none, the stored ones are used.
        config_dir: The user's config folder, if any.
        config_name: The name of the primary config.
    """
    if not words:
        stored: dict[str, Any] = read_sweep(folder)
        words, config_dir = stored["overrides"], config_dir or stored.get("config_dir")
        config_name = stored.get("config_name", config_name)
        if any(MASK in word for word in words):
            raise UsageError("The sweep's secrets were not stored. Add its whole command again.")
    elif not Launch.find().rank:  # only node 0 has the folder
        read_sweep(folder)
    command = expand([*words, f"hydra.sweep.dir={folder}"], True, config_dir, config_name)
    if command.optimiser or any(job.experiment.payoff for job in command.jobs):
        raise UsageError("A study chooses its jobs as it goes, and cannot be resumed.")
    return replace(command, words=words, resume=True)


def earlier(job: Job) -> Result | None:
    """Return the job's stored result if it succeeded, or else its checkpoint, or else None."""
    for name in (FILE_NAME, CHECKPOINT):
        if (job.folder / name).exists():
            result = load(job.folder / name)
            if result.status == "ok" or name == CHECKPOINT:
                result.folder = str(job.folder)
                return result
    return None


class _Setting(NamedTuple):
    """A config key, the `_target_` of its group, and the `repr` of the value it would get today."""

    target: str
    key: str
    today: str


def as_stored(command: Command) -> tuple[list[Job], list[str]]:
    """Return the jobs with the values that the sweep stored, and a note on each changed default.

    A job that has stored no config takes the values that the other jobs have stored.
    """
    stored = [_stored_config(job) for job in command.jobs]
    oldest = sorted(filter(None, stored), key=_top_level)
    defaults = released_defaults(release_of(oldest[0] if oldest else {}))
    moved: dict[_Setting, Any] = {}
    for job, then in zip(command.jobs, stored, strict=True):
        _check_typed(job, then, defaults)
        moved |= {s: then[s.key] for s in _settings(job) if s.key in then}
    jobs, notes = [], []
    for job, then in zip(command.jobs, stored, strict=True):
        today, values = dict(flatten(job.config)), {}
        for setting in _settings(job):
            key = setting.key
            value = then.get(key, moved.get(setting, defaults.get(key, today[key])))
            if value != today[key] and not _is_typed(job, key) and MASK not in str(value):
                values[key] = value
                notes.append(f"Keeping the sweep's {key}={value}, which would now be {today[key]}.")
        jobs.append(job.with_values(values))
    return jobs, list(dict.fromkeys(notes))


def _top_level(config: dict[str, Any]) -> int:
    """Count the top-level keys. If a sweep spans releases, its oldest job has the fewest."""
    return sum("." not in key for key in config)


def _stored_config(job: Job) -> dict[str, Any]:
    """Return the job's stored config with dotted keys, or {} if the job has stored none."""
    for name in (FILE_NAME, CHECKPOINT):
        if (job.folder / name).exists():
            return dict(flatten(load(job.folder / name).config))
    if not (file := job.folder / CONFIG_FILE).exists():
        return {}
    try:
        return dict(flatten(yaml.safe_load(file.read_bytes())))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise UsageError(f"Cannot read {file}: {describe(error)}. Delete it to go on.") from None


def _settings(job: Job) -> list[_Setting]:
    """Return the settings that must not change: all but `tracking` and `loader.workers=auto`."""
    config, found = dict(flatten(job.config)), []
    for key, value in config.items():
        shared_out = key == "loader.workers" and job.asked["loader"].get("workers") == "auto"
        if not shared_out and not key.startswith("tracking."):
            target = config.get(f"{key.partition('.')[0]}._target_", "")
            found.append(_Setting(target, key, repr(value)))
    return found


def _is_typed(job: Job, key: str) -> bool:
    """Return whether the job's overrides set this key, or a nested map that contains it."""
    typed = (word.lstrip("+~").partition("=")[0] for word in job.overrides)
    return any(key == name or ("." in name and key.startswith(f"{name}.")) for name in typed)


def _check_typed(job: Job, then: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Raise `UsageError` if the command's overrides contradict the job's stored config."""
    now = dict(flatten(redact(job.config)))
    for _, key, _ in _settings(job):
        if key not in now or MASK in str(now[key]):
            continue
        # A key that the sweep never had cannot be set now, since only the remaining jobs would get
        # it.
        before = then.get(key, defaults.get(key, now[key]) if then else now[key])
        asked = key.endswith("_target_") or _is_typed(job, key)
        if asked and before != now[key] and MASK not in str(before):
            raise UsageError(
                f"{job.folder} ran with {key}={before}, and this job has {now[key]}. "
                "Resume with the sweep's own command, or start a new one."
            )
