import os
import shutil
import subprocess
from dataclasses import dataclass, field

import pytest

from dlexp.processes.groups import end_groups
from tests.support import start


@dataclass
class Network:
    """Two network namespaces on one cable. Neither has a route to anywhere else."""

    names: list[str]
    addresses = ("10.77.0.1", "10.77.0.2")
    processes: list[subprocess.Popen] = field(default_factory=list)

    def inside(self, node):
        return ["ip", "netns", "exec", self.names[node]]

    def ip(self, node, *words):
        subprocess.run(["ip", "-n", self.names[node], *words], check=True)

    def launch(self, node, *words, through=(), **environment):
        """dlexp in a folder of the node's own, by one command a node or `through` a launcher."""
        place = {"MASTER_ADDR": self.addresses[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        place = {} if through else place | {"RANK": str(node)}
        os.makedirs(f"node{node}", exist_ok=True)
        options = {"env": os.environ | place | environment, "cwd": f"node{node}"}
        self.processes.append(start(*words, prefix=self.inside(node), through=through, **options))
        return self.processes[-1]


@pytest.fixture
def network():
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("network namespaces need root and iproute2")
    network = Network([f"dlexp-{os.getpid()}-{node}" for node in (0, 1)])
    try:
        for name in network.names:
            subprocess.run(["ip", "netns", "add", name], check=True)
        peer = ["peer", "name", "cable", "netns", network.names[1]]
        network.ip(0, "link", "add", "cable", "type", "veth", *peer)
        for node, address in enumerate(network.addresses):
            network.ip(node, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                network.ip(node, "link", "set", link, "up")
        yield network
    finally:
        end_groups([process for process in network.processes if process.poll() is None])
        for name in network.names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
