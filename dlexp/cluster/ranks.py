"""Number a node's ranks, and give each the environment that a user's code expects."""

import os
from collections.abc import Mapping

from dlexp.cluster.rendezvous import interface_of
from dlexp.contracts import Place
from dlexp.results.schema import Node
from dlexp.runtime.host import usable_cpus


def places(topology: list[Node], node: int) -> list[Place]:
    first, here = sum(other.ranks for other in topology[:node]), topology[node].ranks
    world = sum(other.ranks for other in topology)
    return [Place(first + local, world, local, here, node) for local in range(here)]


def rank_environment(place: Place, given: Mapping[str, str], own_address: str) -> dict[str, str]:
    """Return the variables that torchrun would set, less the defaults that are `given`."""
    defaults = {"OMP_NUM_THREADS": str(max(usable_cpus() // place.local_world, 1))}
    if interface := interface_of(own_address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    unset = {k: v for k, v in defaults.items() if k not in os.environ and k not in given}
    return unset | dict(zip(names, map(str, place), strict=True))
