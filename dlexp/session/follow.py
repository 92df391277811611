"""Every node but the first: run the trials that node 0 orders, and write nothing."""

from contextlib import suppress

from dlexp.config.jobs import Command
from dlexp.nodes.wire import Message
from dlexp.results.console import Screen
from dlexp.results.schema import Result
from dlexp.session.station import Setup, Station, open_station


def follow(command: Command, screen: Screen, brief: bool) -> list[Result]:
    """The same results as node 0 has."""
    results: dict[int, Result] = {}
    screen.brief = brief
    with open_station(command, screen) as station:
        for message in station.team.instructions():
            if message["kind"] == "result":
                result = Result.model_validate(message["result"])
                if not result.config.get("probe"):
                    results[message["number"]] = result
                    screen.node_done(result, station.team.node)
                continue
            # Node 0 hears of an error, and it comes back in the result.
            with suppress(Exception), station.team.turn(message), screen.working():
                _obey(station, command, message)
    return [results[number] for number in sorted(results)]


def _obey(station: Station, command: Command, order: Message) -> None:
    job = command.jobs[order["origin"]]
    if order["extra"]:
        job = command.variant(order["extra"], job.folder)
    job = job.with_values(dict(order["changes"]))
    station.screen.detail(f"Running {order['name']}")
    job.experiment.check()
    topology = station.topology(job)
    job, site = station.fit(job, topology)
    listing = station.listing(job, site)
    if order["repeat"] is not None:
        station.measure(Setup(job, topology, site, listing), order["repeat"])
