"""What the launcher says about this process, in torch.distributed's or Slurm's variables."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from dlexp.errors import UsageError

_NEEDED = "Several nodes need MASTER_ADDR, MASTER_PORT, WORLD_SIZE and RANK."


def _has_terminal() -> bool:
    """Whether a terminal is this process's input or controls it, as it does under `nohup`."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return os.isatty(0)
    return True


def _started_by_hand(env: Mapping[str, str]) -> bool:
    """Whether this process was started in an interactive shell of an allocation.

    Slurm never unsets SLURM_PTY_PORT, so the tasks of an `srun` that is typed in such a shell have
    it too. They have no terminal, or else are the very process that `srun --pty` started.
    """
    is_the_task = env.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in env and not is_the_task and _has_terminal()


def _from_slurm(env: Mapping[str, str]) -> dict[str, str]:
    """Translate what srun tells each task into torch.distributed's variables."""
    tasks, nodes = env.get("SLURM_STEP_NUM_TASKS"), env.get("SLURM_STEP_NODELIST")
    if not (tasks and nodes) or env.get("WORLD_SIZE", "").strip() or _started_by_hand(env):
        return {}
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    first_node = re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).partition(",")[0]  # gpu[03-05,07],big
    return {
        "WORLD_SIZE": tasks,
        "RANK": env.get("SLURM_PROCID", ""),
        "LOCAL_RANK": env.get("SLURM_LOCALID", ""),
        "LOCAL_WORLD_SIZE": tasks if env.get("SLURM_STEP_NUM_NODES") == "1" else "1",
        "MASTER_ADDR": env.get("MASTER_ADDR") or first_node,
        # Below the ports that Linux hands out by itself.
        "MASTER_PORT": env.get("MASTER_PORT") or str(20000 + zlib.crc32(step.encode()) % 12000),
    }


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world: int = 1
    address: str = ""
    port: int = 0
    spare: bool = False
    """Of a launcher's processes on a node, the first supervises all ranks. The rest are spare."""
    one_machine: bool = True
    agent_has_port: bool = False

    @classmethod
    def find(cls, env: Mapping[str, str] = os.environ) -> "Launch":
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
