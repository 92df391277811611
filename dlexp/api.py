"""The Python functions that do what the commands do: `run`, `sweep`, `explain`, `tune`, `size`."""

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
    """Measure one job, as `python -m dlexp OVERRIDES` does, and return its result.

    A bad config raises `UsageError`. A run that fails returns a result with `status="failed"` and
    the cause in `error`.

    Args:
        overrides: A list such as `["loader.workers=4"]`, or a nested mapping of the same keys.
        config_dir: A folder with config files of your own.
        config_name: The name of the main config file, without `.yaml`.
        quiet: Set it to False to print the progress and the tables.
        dataset: A torch Dataset to measure in place of a built-in dataset. It must be picklable.
        transform: What to call on each image of a built-in image dataset.
        collate_fn: What to call on each list of samples to make a batch.

    Example:
        result = dlexp.run(["dataset.path=/data/val", "loader=pipeline"])
        print(result.summary.samples_per_s)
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
    """Find the stage that holds a job back, and measure what lifts it.

    The answer is the result's `verdict`. If the job itself cannot run, this raises `DlexpError`.

    Args:
        overrides: The job, as for `run`. Keys such as `explain.budget_s` steer the search.
        config_dir, config_name, quiet, dataset, transform, collate_fn: As for `run`.

    Example:
        verdict = dlexp.explain(["step=sleep", "step.ms=50"], dataset=my_dataset).verdict
        print(verdict.bottleneck, verdict.suggestions)
    """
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
    """Search for faster settings, and write them to tuned.yaml in the result's folder.

    The answer is the result's `tuning`. If the job itself cannot run, this raises `DlexpError`.

    Args:
        overrides: The job, as for `run`. The search leaves alone every key that is set here.
        config_dir, config_name, quiet, dataset, transform, collate_fn: As for `run`.

    Example:
        result = dlexp.tune(["dataset.path=/data/val", "tune.budget_s=60"])
        batches = dlexp.batches(config_dir=result.folder, config_name="tuned")
    """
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
    """Estimate the cores, memory and storage that keep some accelerators busy.

    The answer is the result's `sizing`. If the job itself cannot run, this raises `DlexpError`.

    Args:
        overrides: The job, as for `run`. It needs a `step`, which sets an accelerator's demand.
        config_dir, config_name, quiet, dataset, transform, collate_fn: As for `run`.

    Example:
        sizing = dlexp.size(["step=sleep", "step.ms=120", "size.accelerators=64"]).sizing
        print(sizing.cores.value, sizing.limit)
    """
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
    """Measure every combination of the listed values, as `--multirun` does.

    The results are returned in job order, those of failed jobs included.

    Args:
        overrides: A list in which a key may have several values, such as `loader.workers=2,4`.
        config_dir, config_name, quiet, dataset, transform, collate_fn: As for `run`.

    Example:
        for result in dlexp.sweep(["loader=torch,pipeline", "repeats=3"]):
            print(result.name, result.summary.samples_per_s)
    """
    objects = dataset, transform, collate_fn
    return _perform("sweep", overrides, config_dir, config_name, quiet, objects)
