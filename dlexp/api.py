"""Measure from Python."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from dlexp import given
from dlexp.config.arguments import Overrides, objects_of, words_of
from dlexp.config.jobs import expand, single
from dlexp.dispatch import perform
from dlexp.display.console import Screen
from dlexp.results.schema import Result
from dlexp.runtime.process_state import keeping_random
from dlexp.runtime.scratch import Scratch
from dlexp.runtime.secrets import masked_errors


@masked_errors()
@keeping_random()
def _perform(
    verb: str | None,
    overrides: Overrides,
    config_dir: str | os.PathLike[str] | None,
    config_name: str,
    quiet: bool,
    objects: tuple[Any, Any, Any],
) -> list[Result]:
    """Run a command. The measuring processes find the user's objects in a temporary pickle."""
    by_role = objects_of(*objects)
    words = words_of(overrides, by_role)
    with ExitStack() as stack:
        if by_role:
            given.write(by_role, file := stack.enter_context(Scratch()).path / "given.pickle")
            words += words_of({f"+hydra.job.env_set.{given.FILE_VARIABLE}": file}, {})
        if verb == "sweep":
            return perform(expand(words, True, config_dir, config_name), Screen(quiet))
        return perform(single(words, config_dir, config_name), Screen(quiet), verb)


def run(
    overrides: Overrides = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
    dataset: Any = None,
    transform: Any = None,
    collate_fn: Any = None,
) -> Result:
    """Do what `python -m dlexp OVERRIDES` does.

    A bad config raises `UsageError`. A run that fails returns `status="failed"` and its `error`.
    """
    objects = dataset, transform, collate_fn
    return _perform(None, overrides, config_dir, config_name, quiet, objects)[0]


def explain(
    overrides: Overrides = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
    dataset: Any = None,
    transform: Any = None,
    collate_fn: Any = None,
) -> Result:
    """Do what `python -m dlexp explain` does. The answer is the result's `verdict`."""
    objects = dataset, transform, collate_fn
    return _perform("explain", overrides, config_dir, config_name, quiet, objects)[0]


def tune(
    overrides: Overrides = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
    dataset: Any = None,
    transform: Any = None,
    collate_fn: Any = None,
) -> Result:
    """Do what `python -m dlexp tune` does. The answer is the result's `tuning`."""
    objects = dataset, transform, collate_fn
    return _perform("tune", overrides, config_dir, config_name, quiet, objects)[0]


def size(
    overrides: Overrides = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
    dataset: Any = None,
    transform: Any = None,
    collate_fn: Any = None,
) -> Result:
    """Do what `python -m dlexp size` does. The answer is the result's `sizing`."""
    objects = dataset, transform, collate_fn
    return _perform("size", overrides, config_dir, config_name, quiet, objects)[0]


def sweep(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
    dataset: Any = None,
    transform: Any = None,
    collate_fn: Any = None,
) -> list[Result]:
    """Do what `--multirun` does. The results are in job order, failed ones included."""
    objects = dataset, transform, collate_fn
    return _perform("sweep", overrides, config_dir, config_name, quiet, objects)
