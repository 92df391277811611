"""Number a node's ranks, and give each the environment that torch.distributed code expects."""

import os
from collections.abc import Mapping

from dlexp.cluster.rendezvous import interface_of
from dlexp.contracts import Place
from dlexp.results.schema import Node
from dlexp.runtime.host import usable_cpus


def places(topology: list[Node], node: int) -> list[Place]:
    """Return the place of each rank on the node with this number. Ranks go node by node."""
    first, here = sum(other.ranks for other in topology[:node]), topology[node].ranks
    world = sum(other.ranks for other in topology)
    return [Place(first + local, world, local, here, node) for local in range(here)]


def rank_environment(place: Place, given: Mapping[str, str], own_address: str) -> dict[str, str]:
    """Return the variables that torchrun would set for a rank.

    Args:
        place: The rank's place.
        given: The variables that the job's config sets. Neither they nor this process's own are
            overridden by the defaults for OMP_NUM_THREADS and GLOO_SOCKET_IFNAME.
        own_address: This node's address, which selects Gloo's network interface.
    """
    defaults = {"OMP_NUM_THREADS": str(max(usable_cpus() // place.local_world, 1))}
    if interface := interface_of(own_address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    unset = {k: v for k, v in defaults.items() if k not in os.environ and k not in given}
    return unset | dict(zip(names, map(str, place), strict=True))
