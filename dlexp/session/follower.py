"""Every node but the first: run the trials that node 0 orders, and write nothing."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dlexp.cluster.transport import Message
from dlexp.config.jobs import Command
from dlexp.display.console import Screen
from dlexp.results.schema import Result
from dlexp.session.node import NodeRunner, Setup, open_node


def follow(command: Command, screen: Screen, brief: bool) -> list[Result]:
    """The same results as node 0 has."""
    results: dict[int, Result] = {}
    screen.brief = brief
    with open_node(command, screen) as runner:
        for message in runner.coordinator.instructions():
            if message["kind"] == "result":
                result = Result.model_validate(message["result"])
                if not result.config.get("probe"):
                    results[message["number"]] = result
                    screen.node_done(result, runner.coordinator.node)
                continue
            # Node 0 hears of an error, and it comes back in the result.
            with suppress(Exception), runner.coordinator.turn(message), screen.working():
                _obey(runner, command, message)
    return [results[number] for number in sorted(results)]


def _obey(runner: NodeRunner, command: Command, order: Message) -> None:
    job = command.jobs[order["origin"]]
    if order["extra"]:
        job = command.variant(order["extra"], job.folder)
    job = replace(job.with_values(dict(order["changes"])), folder=Path(order["folder"]))
    runner.screen.detail(f"Running {order['name']}")
    job.experiment.check()
    topology = runner.topology(job)
    job, location = runner.fit(job, topology)
    listing = runner.listing(job, location)
    if order["repeat"] is not None:
        runner.measure(Setup(job, topology, location, listing), order["repeat"])
