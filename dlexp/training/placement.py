"""Find which share of the data is this process's, and how many ranks share its CPUs.

Ranks that hold parts of one model (tensor, context or pipeline parallelism) must get the same
batches. So the data is sharded by the data-parallel rank, which need not be the global one.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dlexp.errors import UsageError
from dlexp.training.in_lightning import running_trainer

_DATA_DIMENSIONS = {
    *("dp", "ddp", "data", "batch", "data_parallel", "fsdp", "hsdp"),
    *("dp_replicate", "dp_shard", "replicate", "replica", "shard"),
}
_MODEL_DIMENSIONS = {
    *("tp", "cp", "sp", "pp", "mp", "tensor", "context", "sequence", "pipeline", "model"),
    *("tensor_parallel", "context_parallel", "sequence_parallel"),
    *("pipeline_parallel", "model_parallel"),
}
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


@dataclass(frozen=True)
class Place:
    """A process's data-parallel rank and world size, which decide its share of the data."""

    rank: int = 0
    world: int = 1
    peers: tuple[int, ...] = ()
    """The global ranks that must have the same data and seed. Empty if those are not known."""


def given_place(
    rank: int | None, world_size: int | None, mesh: Any, group: Any
) -> Callable[[], Place | None]:
    """Check the arguments of `dlexp.batches`, and return a function that gives their place.

    The function returns None if no argument was given. It is called at each pass, since a program
    may start its process group after it has opened its batches.
    """
    numbered = rank is not None or world_size is not None
    if numbered + (mesh is not None) + (group is not None) > 1:
        raise UsageError("Give only one of mesh=, group=, and rank= with world_size=.")
    if numbered:
        own, world = _checked(rank, world_size)
        return lambda: place_among_all(own, world, must_match=True)
    place = None
    if mesh is not None:
        place = _place_in_mesh(mesh)
    elif group is not None:
        place = _place_in_group(group)
    return lambda: place


def _checked(rank: Any, world_size: Any) -> tuple[int, int]:
    is_whole = hasattr(rank, "__index__") and hasattr(world_size, "__index__")
    if not is_whole or not 0 <= rank < world_size:
        raise UsageError(
            f"Give both or neither of rank={rank!r} and world_size={world_size!r}, as whole "
            "numbers with rank below it."
        )
    return int(rank), int(world_size)


def _global_place() -> tuple[int, int]:
    """Return this process's rank and the world size, by torch.distributed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def place_among_all(rank: int, world: int, must_match: bool = False) -> Place:
    """Return a place whose peers are all ranks of torch.distributed.

    With `must_match`, the place has peers only if `rank` and `world` equal torch.distributed's own.
    A program that numbers its ranks in another way may be running independent jobs on them.
    """
    global_rank, global_world = _global_place()
    if global_world == 1 or (must_match and (rank, world) != (global_rank, global_world)):
        return Place(rank, world)
    return Place(rank, world, tuple(range(global_world)))


def _place_in_group(group: Any) -> Place:
    import torch.distributed as distributed

    if not isinstance(group, distributed.ProcessGroup):
        raise UsageError(
            f"group= takes the data-parallel process group that this rank belongs to, and got "
            f"{group!r}. Pass a DeviceMesh as mesh=."
        )
    peers = tuple(distributed.get_process_group_ranks(group))
    return Place(distributed.get_rank(group), len(peers), peers)


def _place_in_mesh(mesh: Any) -> Place:
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise UsageError(
            f"mesh= takes a DeviceMesh, and got a {type(mesh).__name__}. Pass a process group as "
            "group=."
        )
    if (coordinate := mesh.get_coordinate()) is None:
        raise UsageError("This rank is not in the mesh that it passed to dlexp.batches.")
    peers = tuple(mesh.mesh.flatten().tolist())
    names = [name.lower() for name in mesh.mesh_dim_names or ()]
    if mesh.ndim == 1 and not _MODEL_DIMENSIONS.intersection(names):
        return Place(coordinate[0], len(peers), peers)
    if not names or not set(names) <= _DATA_DIMENSIONS | _MODEL_DIMENSIONS:
        raise UsageError(
            f"dlexp cannot tell which dimensions of this mesh divide the data: their names are "
            f"{mesh.mesh_dim_names}. Pass only those, as in mesh=mesh['dp'], or their group=."
        )
    rank, world = 0, 1
    for name, size, at in zip(names, mesh.shape, coordinate, strict=True):
        if name in _DATA_DIMENSIONS:
            rank, world = rank * size + at, world * size
    if world == 1 and len(peers) < _global_place()[1]:
        raise UsageError(
            f"This part of a mesh has only the dimensions {mesh.mesh_dim_names}, so all ranks "
            "would get the same batches. Pass the whole mesh, or its data-parallel part."
        )
    return Place(rank, world, peers)


def trainer_place() -> Place | None:
    """Return the place that Lightning or accelerate would give a DataLoader, if one is running."""
    if trainer := running_trainer():
        if options := getattr(trainer.strategy, "distributed_sampler_kwargs", None):
            return place_among_all(options["rank"], options["num_replicas"])
        return None
    if (accelerate := sys.modules.get("accelerate.state")) is None:
        return None
    state = accelerate.AcceleratorState._shared_state
    if not state or state.get("num_processes", 1) == 1:
        return None
    if (mesh := state.get("ds_device_mesh")) is not None:  # DeepSpeed's mesh has only `tp`
        size = mesh.size()
        return place_among_all(state["process_index"] // size, state["num_processes"] // size)
    if (mesh := state.get("device_mesh")) is not None:
        return _place_in_mesh(mesh)
    return place_among_all(state["process_index"], state["num_processes"])


def default_place() -> Place:
    """Return the place by torch.distributed, for a job in which every rank is data-parallel."""
    return place_among_all(*_global_place())


def local_ranks() -> int:
    """Return how many ranks share this machine's CPUs, as far as their launcher tells."""
    for name in _LOCAL_SIZES:
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    if _has_own_cpus():
        return 1
    if trainer := running_trainer():
        return int(trainer.num_devices)
    world = _global_place()[1]
    if world > 1 and (nodes := os.environ.get("SLURM_STEP_NUM_NODES", "")).isdigit():
        return -(-world // int(nodes))
    # A launcher such as torch.multiprocessing.spawn starts a rank for each GPU of the machine.
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and torch.cuda.device_count() > 1:
        return min(world, int(torch.cuda.device_count()))
    return world


def _has_own_cpus() -> bool:
    """Return whether Slurm has bound this task to CPUs that no other rank uses."""
    masks = os.environ.get("SLURM_CPU_BIND_LIST", "").split(",")
    return len(masks) > 1 and len(set(masks)) == len(masks)
