"""What the launcher says about this process, in torch.distributed's variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from dlexp.errors import UsageError

_NEEDED = "Several nodes need MASTER_ADDR, MASTER_PORT, WORLD_SIZE and RANK."


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    world: int = 1
    address: str = ""
    port: int = 0
    spare: bool = False
    """torchrun starts a process for each rank. The first of a node supervises all its ranks."""
    one_machine: bool = True
    agent_has_port: bool = False

    @classmethod
    def find(cls, env: Mapping[str, str] = os.environ) -> "Launch":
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
