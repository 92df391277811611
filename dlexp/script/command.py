"""Watch or explain a script, and store the result."""

import os
import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from dlexp import process_state, secrets
from dlexp.attached import log
from dlexp.config.build import build
from dlexp.config.jobs import Job, single
from dlexp.contracts import Explain, Part
from dlexp.display import script as wording
from dlexp.display.console import Screen
from dlexp.errors import DlexpError, UsageError
from dlexp.results.events import event_warnings
from dlexp.results.schema import Node, Result, Trial
from dlexp.results.script import ScriptLoader
from dlexp.results.statistics import summarise
from dlexp.scratch import Scratch
from dlexp.script.causes import causes_of
from dlexp.script.figures import epochs_of, figures_of, timeline_of
from dlexp.script.inquiry import Inquiry, await_pause
from dlexp.script.launch import end_unnoticed, exit_like, launched
from dlexp.script.logs import read_logs
from dlexp.session.logbook import Logbook
from dlexp.session.record import blank_result, save

_KEYS = ("tracking", "hydra", "explain", "stall_timeout_s")
_WORDS = {"true": True, "false": False, "null": None}


class Watch(Part):
    compile: bool = False
    loader: str | None = None
    """The `file:line` of the loader that the summary and the trials are of."""


def split(argv: Sequence[str]) -> tuple[list[str], list[str] | None]:
    """Return dlexp's own arguments, and the script's command if there is one."""
    if argv and argv[0] in ("watch", "explain"):
        for at, word in enumerate(argv):
            if word == "--":
                return list(argv[:at]), _runnable(argv[at + 1 :])
            if word.endswith(".py") and ("=" not in word or os.path.isfile(word)):
                return list(argv[:at]), _runnable(argv[at:])
            if word in ("python", "python3", "torchrun", "accelerate"):
                return list(argv[:at]), list(argv[at:])
    return list(argv), None


def _runnable(words: Sequence[str]) -> list[str]:
    if words and words[0].endswith(".py"):
        if not os.path.isfile(words[0]):
            raise UsageError(f"There is no script {words[0]}.")
        return [sys.executable, *words]
    return list(words)


def run(
    verb: str, words: list[str], script: list[str] | None, config_dir: str | None, config_name: str
) -> int:
    """Return the exit status: for `watch`, the script's own."""
    if not script:
        raise UsageError(f"Give the command after two dashes: dlexp {verb} -- python train.py ARGS")
    job, watch = _job(verb, words, script, config_dir, config_name)
    job.save_config()
    result, screen = blank_result(job), Screen(stderr=True)
    result.command = shlex.join(["python", "-m", "dlexp", verb, *job.overrides, "--"])
    result.command += f" {job.config['command']}"
    with Scratch() as scratch:
        folder = scratch.path
        log.write(folder / "options.json", watch.model_dump() | {"explain": verb == "explain"})
        with launched(script, folder, job.env) as process:
            paused = await_pause(process, folder) if verb == "explain" else {}
            if not paused:
                _fill(result, folder, watch, None, process.wait())
                if verb == "explain" and result.status == "ok":
                    result.warnings.append(
                        "The script ended before any trial: no pass with gradients had 4 batches. "
                        "To explain another loader, name it in watch.loader=FILE:LINE."
                    )
            else:
                try:
                    main = _fill(result, folder, watch, next(iter(paused.values()))["loader"], 0)
                    assert main is not None
                    screen.say(f"dlexp has paused the script, to try settings of {main.where}.")
                    options = job.experiment.explain or Explain()
                    inquiry = Inquiry(process, folder, paused, main, options, screen)
                    result.verdict = inquiry.verdict(_cpus(result), job.experiment.stall_timeout_s)
                    logs = read_logs(folder)
                    result.notes = logs.notes
                    result.warnings += [*logs.warnings, *inquiry.warnings]
                    result.warnings = list(dict.fromkeys(result.warnings))
                except DlexpError as error:
                    result.status, result.error, result.error_kind = "failed", str(error), "run"
                finally:
                    end_unnoticed(process)
    _publish(job, result.redacted(), screen)
    return int(result.status != "ok") if paused else exit_like(process.returncode)


def _job(
    verb: str, words: list[str], script: list[str], config_dir: str | None, config_name: str
) -> tuple[Job, Watch]:
    own = [word.lstrip("+") for word in words if word.lstrip("+").startswith("watch.")]
    others = [word for word in words if word.lstrip("+") not in own]
    if odd := [word for word in others if not word.lstrip("+").startswith(_KEYS)]:
        raise UsageError(
            f"{secrets.redact_override(odd[0])} does not apply to a script, which makes its own "
            "loader. It takes watch.*, explain.*, tracking.* and hydra.run.dir, and then "
            "-- python train.py ARGS."
        )
    typed = dict(word.removeprefix("watch.").partition("=")[::2] for word in own)
    watch = build(Watch, {k: _WORDS.get(v.lower(), v) for k, v in typed.items()}, "watch")
    job = single(others, config_dir, config_name).jobs[0]
    for before, word in pairwise(["", *script]):  # such as --api-key VALUE and --token=VALUE
        key, equals, value = word.partition("=")
        if equals or before.startswith("-"):
            secrets.learn(value or word, (key if equals else before).strip("-").replace("-", "_"))
    shown = secrets.redact([Path(script[0]).name, *script[1:]])
    config = {"command": shlex.join(shown), "watch": watch.model_dump()}
    config |= {key: job.config[key] for key in ("tracking", "explain")}
    name = " ".join([verb, *own, *shown])
    return replace(job, name=name, config=config, options={}, overrides=own + job.overrides), watch


def _cpus(result: Result) -> int:
    return max(result.environment.cpus // result.topology[0].ranks, 1)


def _fill(
    result: Result, folder: Path, watch: Watch, paused_at: str | None, status: int
) -> ScriptLoader | None:
    """Fill in what was watched, and return the main loader, of which the summary is."""
    logs = read_logs(folder)
    result.notes, result.warnings = logs.notes, logs.warnings
    result.loaders = [figures_of(loader) for loader in logs.loaders]
    if status < 0:
        result.error = f"The script was ended by {signal.Signals(-status).name}."
    elif status:
        result.error = f"The script exited with status {status}."
    elif not logs.loaders:
        result.error = (
            "The script took no batch from a torch DataLoader, or its Python ignores PYTHONPATH. "
            "To time another kind of loader, wrap it in dlexp.watch()."
        )
    result.status = "failed" if result.error else "ok"
    if result.error:
        interrupted = status in (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT)
        result.error_kind = "interrupted" if interrupted else "run"
    if not logs.loaders:
        return None

    def weight(at: int) -> tuple[bool, bool, bool, float]:
        figures = result.loaders[at]
        named = bool(watch.loader) and figures.where.endswith(os.path.normpath(watch.loader or ""))
        return logs.loaders[at].key == paused_at, named, not figures.role, figures.seconds

    chosen = max(range(len(logs.loaders)), key=weight)
    main, logged = result.loaders[chosen], logs.loaders[chosen]
    main.role, main.main = main.role or "training", True
    if watch.loader and not weight(chosen)[1]:
        result.warnings.append(f"No loader was made at watch.loader={watch.loader}.")
    machine = result.environment
    result.topology = [Node(node=0, host=machine.host, ranks=len(main.ranks), cpus=machine.cpus)]
    for loader in result.loaders:
        loader.causes = causes_of(loader, _cpus(result))
    result.config["loader"], result.epochs = main.settings, epochs_of(logged)
    result.timeline = timeline_of(logged)
    result.warnings += event_warnings(result)
    result.trials = [Trial(repeat=0, startup_s=main.startup_s[0])]
    if result.status == "ok":
        result.summary = summarise(result.epochs, result.trials)
    if watch.compile and not any(loader.settings["compiled"] for loader in result.loaders):
        result.warnings.append("watch.compile found no Dataset with a `transform` that it knows.")
    if any(one.event["cuda"] for one in logged.passes):
        result.notes.append(
            "Waits are the host's. A GPU may work through a part of them, unless each step ends "
            "in a synchronisation such as loss.item()."
        )
    return main


def _publish(job: Job, result: Result, screen: Screen) -> None:
    save(result, screen, with_page=True)
    wording.show(result, screen)
    with process_state.held():
        logbook = Logbook(screen)
        logbook.log(job, result, once=False)
    for line in logbook.ui_commands:
        screen.say(f"Open the MLflow UI with: {line}")
