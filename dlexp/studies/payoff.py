"""`experiment=cache_payoff`: saturate a store and the cache in front of it, and compare them."""

from dlexp.config.command import Command, Job
from dlexp.display import verdicts
from dlexp.display.console import Screen
from dlexp.display.payoff import show
from dlexp.errors import UsageError
from dlexp.results.payoff import FILE_NAME, Report
from dlexp.results.schema import Result, write_json
from dlexp.results.tracking import run_name
from dlexp.session.leader import Session, open_session
from dlexp.studies.payoff_report import compare, fastest
from dlexp.studies.trials import rate


def study(command: Command, screen: Screen) -> list[Result]:
    """Run the study on a command of two jobs, the store's first. Return the results of all jobs."""
    store, cache = _sides(command)
    with open_session(command, screen) as session:
        (command.folder / FILE_NAME).unlink(missing_ok=True)  # an earlier study may have left one
        screen.say("Raising loader.readers until the store saturates, and then the cache", "bold")
        direct = _climb(session, command, store, store.config["loader"]["readers"])
        if direct[-1].status == "ok":
            # The cache fills only once, so let it do that as fast as the store can deliver.
            readers = fastest(direct).config["loader"]["readers"]
            cached = _climb(session, command, cache, readers)
        if session.results[-1].status != "ok":
            screen.say(verdicts.of_a_failed_study(session.results[-1]), "red")
        else:
            report = compare(store.name, direct, cache.name, cached)
            show(report, screen)
            screen.remarks([fastest(direct), fastest(cached)])
            _keep(report, session, command)
        screen.say(f"Results: {command.folder}")
        session.write_report()
    return session.results


def _sides(command: Command) -> tuple[Job, Job]:
    """Return the store's job and the cache's, or raise if the command is no valid study."""
    if len(command.jobs) != 2 or not all(job.experiment.payoff for job in command.jobs):
        raise UsageError(
            "cache_payoff compares two storages, and sweeps nothing else: storage=STORE,CACHE."
        )
    store, cache = command.jobs
    for job in command.jobs:
        if job.refusal:
            raise UsageError(f"{job.name}: {job.refusal}")
        if "readers" not in job.config["loader"]:
            raise UsageError("cache_payoff raises loader.readers, so it needs loader=pipeline.")
        if job.experiment.duration_s or job.experiment.epochs < 2:
            raise UsageError(
                "cache_payoff needs one whole epoch to fill the cache, and more to read it. "
                "Use epochs=2 or more, and dataset.limit in place of duration_s."
            )
    if store.config | {"storage": None} != cache.config | {"storage": None}:
        raise UsageError("The two jobs of cache_payoff may differ only in their storage.")
    first, second = (job.config["storage"] for job in command.jobs)
    if first.get("endpoint") and first["endpoint"] == second.get("endpoint"):
        raise UsageError(
            "storage.endpoint applies to both sides. Put each storage's address and root in a "
            "file of its own, and sweep the two: storage=my_store,my_cache."
        )
    return store, cache


def _climb(session: Session, command: Command, job: Job, readers: int) -> list[Result]:
    """Double the readers until that gains too little, or a job fails."""
    fixed = (
        job.with_values({"loader.max_readers": None})
        if job.config["loader"].get("max_readers")
        else job
    )
    limits = job.experiment.payoff
    assert limits is not None
    results: list[Result] = []
    while True:
        best = max(map(rate, results), default=0)
        folder = command.folder / str(len(session.results))
        results += session.run([fixed.changed("loader.readers", readers, folder)])
        readers *= 2
        if rate(results[-1]) <= best * (1 + limits.min_gain) or readers > limits.max_readers:
            return results


def _keep(report: Report, session: Session, command: Command) -> None:
    """Write the report to payoff.json, and log it as an MLflow run."""
    file = command.folder / FILE_NAME
    write_json(file, report.model_dump())
    name = run_name("cache payoff", report.cache.local_server or report.store.local_server)
    figures = report.model_dump(exclude={"format"})
    session.logbook.track(
        command.jobs[0],
        lambda tracker: tracker.log_report(name, report.verdict, figures, file),
        str(command.folder),
    )
