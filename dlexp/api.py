"""Measure from Python."""

import os
from collections.abc import Sequence

from dlexp.config.jobs import expand, single
from dlexp.dispatch import perform
from dlexp.display.console import Screen
from dlexp.process_state import keeping_random
from dlexp.results.schema import Result
from dlexp.secrets import masked_errors


@masked_errors()
@keeping_random()
def run(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
) -> Result:
    """Do what `python -m dlexp OVERRIDES` does.

    A bad config raises `UsageError`. A run that fails returns `status="failed"` and its `error`.
    """
    return perform(single(overrides, config_dir, config_name), Screen(quiet))[0]


@masked_errors()
@keeping_random()
def explain(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
) -> Result:
    """Do what `python -m dlexp explain` does. The answer is the result's `verdict`."""
    return perform(single(overrides, config_dir, config_name), Screen(quiet), "explain")[0]


@masked_errors()
@keeping_random()
def tune(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
) -> Result:
    """Do what `python -m dlexp tune` does. The answer is the result's `tuning`."""
    return perform(single(overrides, config_dir, config_name), Screen(quiet), "tune")[0]


@masked_errors()
@keeping_random()
def sweep(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | os.PathLike[str] | None = None,
    config_name: str = "config",
    quiet: bool = True,
) -> list[Result]:
    """Do what `--multirun` does. The results are in job order, failed ones included."""
    return perform(expand(overrides, True, config_dir, config_name), Screen(quiet))
