"""Measure from Python."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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


@contextmanager
def _words(overrides: Overrides, objects: Mapping[str, Any]) -> Iterator[list[str]]:
    """Yield the overrides, with which the measuring processes find the objects meanwhile."""
    words = words_of(overrides, objects)
    if not objects:
        yield words
        return
    with Scratch() as scratch:
        given.write(objects, file := scratch.path / "given.pickle")
        yield [*words, *words_of({f"+hydra.job.env_set.{given.FILE_VARIABLE}": file}, {})]


@masked_errors()
@keeping_random()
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
    with _words(overrides, objects_of(dataset, transform, collate_fn)) as words:
        return perform(single(words, config_dir, config_name), Screen(quiet))[0]


@masked_errors()
@keeping_random()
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
    with _words(overrides, objects_of(dataset, transform, collate_fn)) as words:
        return perform(single(words, config_dir, config_name), Screen(quiet), "explain")[0]


@masked_errors()
@keeping_random()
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
    with _words(overrides, objects_of(dataset, transform, collate_fn)) as words:
        return perform(single(words, config_dir, config_name), Screen(quiet), "tune")[0]


@masked_errors()
@keeping_random()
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
    with _words(overrides, objects_of(dataset, transform, collate_fn)) as words:
        return perform(single(words, config_dir, config_name), Screen(quiet), "size")[0]


@masked_errors()
@keeping_random()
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
    with _words(overrides, objects_of(dataset, transform, collate_fn)) as words:
        return perform(expand(words, True, config_dir, config_name), Screen(quiet))
