"""Find this process's place in a launch, from torch.distributed's or Slurm's variables."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from dlexp.errors import UsageError

_NEEDED = "Several nodes need MASTER_ADDR, MASTER_PORT, WORLD_SIZE and RANK."


def _has_terminal() -> bool:
    """Return whether this process has a controlling terminal, or a terminal as its input."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return os.isatty(0)
    return True


def _started_by_hand(env: Mapping[str, str]) -> bool:
    """Return whether this process was started from an interactive shell in a Slurm allocation.

    Such a shell sets SLURM_PTY_PORT, but the tasks of an `srun` that is typed there inherit it too.
    Those tasks either have no terminal, or are the very process that `srun --pty` started.
    """
    is_the_task = env.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in env and not is_the_task and _has_terminal()


def _from_slurm(env: Mapping[str, str]) -> dict[str, str]:
    """Translate srun's variables into torch.distributed's. Return {} if they do not apply."""
    tasks, nodes = env.get("SLURM_STEP_NUM_TASKS"), env.get("SLURM_STEP_NODELIST")
    if not (tasks and nodes) or env.get("WORLD_SIZE", "").strip() or _started_by_hand(env):
        return {}
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    # The first node of "gpu[03-05,07],big" is "gpu03".
    first_node = re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0]
    return {
        "WORLD_SIZE": tasks,
        "RANK": env.get("SLURM_PROCID", ""),
        "LOCAL_RANK": env.get("SLURM_LOCALID", ""),
        "LOCAL_WORLD_SIZE": tasks if env.get("SLURM_STEP_NUM_NODES") == "1" else "1",
        "MASTER_ADDR": env.get("MASTER_ADDR") or first_node,
        # The default port lies below Linux's range of ephemeral ports.
        "MASTER_PORT": env.get("MASTER_PORT") or str(20000 + zlib.crc32(step.encode()) % 12000),
    }


@dataclass(frozen=True)
class Launch:
    """This process's place among all those that a launcher, such as torchrun or srun, started.

    `rank` and `world` count the launcher's processes, and not dlexp's ranks. `address` and `port`
    are node 0's. `agent_has_port` means that torchrun's agent already listens on that port.
    """

    rank: int = 0
    world: int = 1
    address: str = ""
    port: int = 0
    spare: bool = False
    """True if this process only waits for results.

    If a launcher starts several processes on a node, the first supervises all of that node's ranks.
    """
    one_machine: bool = True
    agent_has_port: bool = False

    @classmethod
    def find(cls, env: Mapping[str, str] = os.environ) -> "Launch":
        """Read the launch from the environment `env`. Without a launcher, `world` is 1."""
        env = {**env, **_from_slurm(env)}

        def number(name: str, least: int, most: int, default: int | None = None) -> int:
            text = env.get(name, "").strip()
            if not text and default is not None:
                return default
            if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
                what = f"={text} is not a number from {least} to {most}" if text else " is not set"
                raise UsageError(f"{name}{what}. {_NEEDED}")
            return int(text)

        if (world := number("WORLD_SIZE", 1, 1_000_000, 1)) == 1:
            return cls()
        if not (address := env.get("MASTER_ADDR", "").strip()):
            raise UsageError(f"WORLD_SIZE={world}, and MASTER_ADDR is not set. {_NEEDED}")
        rank = number("RANK", 0, world - 1)
        return cls(
            rank,
            world,
            address,
            number("MASTER_PORT", 1, 65535),
            spare=number("LOCAL_RANK", 0, rank, 0) > 0,
            one_machine=number("LOCAL_WORLD_SIZE", 1, world, 1) == world,
            agent_has_port=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
