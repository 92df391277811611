"""Keep importable the modules of earlier releases that have since moved or been split."""

from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "datasets.images.window": "imaging.jpeg",
    "datasets.images.window.header": "imaging.jpeg.header",
    "datasets.images.window.render": "imaging.jpeg.header",
    "datasets.images.window.scan": "imaging.jpeg.scan",
    "datasets.images.window.vectors": "imaging.jpeg.vectors",
    "demo.servers.keeper": "demo.servers.reaper",
    "loaders.columns": "batching.columns",
    "loaders.pipeline.crew": "loaders.pipeline.schedulers",
    "loaders.pipeline.pace": "loaders.pipeline.read_policy",
    "nodes": "cluster",
    "nodes.joining": "cluster.rendezvous",
    "nodes.launch": "cluster.launch",
    "nodes.team": "cluster.coordinator",
    "nodes.wire": "cluster.transport",
    "results.console": "display.console",
    "results.report": "display.report",
    "results.report.charts": "display.report.charts",
    "results.tables": "display.tables",
    "results.ui": "display.ui",
    "runner": "measure",
    "runner.audit": "measure.audit",
    "runner.child": "processes.child",
    "runner.forkserver": "processes.forkserver",
    "runner.group": "measure.group cluster.agent",
    "runner.loop": "measure.loop",
    "runner.merge": "measure.merge",
    "runner.pagecache": "measure.pagecache",
    "runner.plan": "input.plan",
    "runner.probes": "measure.probes",
    "runner.process": "processes.supervisor",
    "runner.reads": "measure.reads",
    "runner.resources": "measure.cpu processes.memory",
    "runner.rig": "input.rank",
    "runner.trial": "measure.trial",
    "session.data": "input.location input.preparation",
    "session.follow": "session.follower",
    "session.run": "session.leader",
    "session.signals": "processes.signals",
    "session.station": "session.node",
}
"""Each old module, and the modules that have its names now."""
RENAMED = {
    "Cpu": "CpuTimes",
    "Crew": "Scheduler",
    "Ledger": "IdCounter",
    "Meet": "AtBarrier",
    "Meeting": "GroupAddress",
    "Pace": "ReadPolicy",
    "Peer": "NodeConnection",
    "ProbeRig": "ProbeInput",
    "Rig": "RankInput",
    "Share": "RankReport",
    "Site": "DataLocation",
    "Station": "NodeRunner",
    "Team": "Coordinator",
    "open_station": "open_node",
    "stage": "place_copy",
}


class MovedModules(MetaPathFinder, Loader):
    """Python asks this last, so only for a module that no file provides."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.startswith("dlexp.") and name.removeprefix("dlexp.") in MOVED:
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for home in MOVED[module.__name__.removeprefix("dlexp.")].split():
            theirs = vars(import_module(f"dlexp.{home}"))
            names |= {name: value for name, value in theirs.items() if not name.startswith("_")}
        names |= {old: names[new] for old, new in RENAMED.items() if new in names}
