"""What `Batches.state_dict` holds, and what must be unchanged for it to apply.

The state is one key with a string of JSON. torch.distributed.checkpoint restores only the keys
that a fresh object has, and lets strings change their size, so this shape never has to change.
"""

import json
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from dlexp.errors import UsageError
from dlexp.input.dealing import Leg, Split
from dlexp.training.opening import OpenInput

KEY = "dlexp"
VERSION = 1
_Count = Annotated[int, Field(ge=0)]
_Size = Annotated[int, Field(ge=1)]


class Position(NamedTuple):
    """How far the batches have come."""

    epoch: int
    legs: tuple[Leg, ...] = ()
    """What has been handed out of the epoch. Empty before its first batch, and after its last."""
    ended: bool = False

    def following(self) -> "Position":
        """Return where the next pass begins, if nothing else is said."""
        return Position(self.epoch + 1) if self.ended else self


class _Leg(BaseModel):
    world: _Size
    batch_size: _Size
    tail: Literal["keep", "drop", "pad"]
    drop_last: bool
    steps: _Count
    lost: tuple[tuple[_Count, _Count], ...]


class _State(BaseModel):
    epoch: _Count
    ended: bool
    legs: list[_Leg]
    data: dict[str, Any]
    order: dict[str, Any]


def why_no_state(opened: OpenInput) -> str | None:
    """Return why a pass of these batches cannot be taken up in its middle, if it cannot."""
    rank_input = opened.input
    planner = rank_input.planner
    if rank_input.work.hooks.iterable:
        return "an iterable dataset has no position to go back to. Use a map-style one"
    if opened.experiment.form in ("encoded", "external"):
        return "this loader reads and draws for itself. Use loader=pipeline or loader=torch"
    if not rank_input.feed.ordered:
        return "this loader delivers in the order in which its workers finish"
    if not planner.arranges and (planner.mixes or rank_input.work.skip_bad):
        return "this loader places shuffled and skipped rows in its own way. Use loader=pipeline"
    return None


class States:
    """Turns positions in one open input into states, and back."""

    def __init__(self, opened: OpenInput) -> None:
        self._opened = opened
        self._checksum: tuple[int, int] | None = None

    @cached_property
    def _data(self) -> dict[str, Any]:
        """What must be the same at any position, by the names under which it is refused."""
        experiment, rank_input = self._opened.experiment, self._opened.input
        return {
            "dataset": experiment.dataset.identity(),
            "the number of samples": rank_input.rows,
            "the listing's fingerprint": self._opened.fingerprint,
            "seed": experiment.seed,
        }

    def _order(self, epoch: int) -> dict[str, Any]:
        """Return what must be the same within an epoch that has begun."""
        rank_input = self._opened.input
        planner, sampler = rank_input.planner, rank_input.sampler
        if self._checksum is None or self._checksum[0] != epoch:
            self._checksum = epoch, zlib.crc32(np.stack(planner.order(epoch).ranges).data)
        return {
            "sampler": type(sampler).__name__.lower(),
            "sampler.window": rank_input.work.window if planner.mixes else 0,
            "sampler.elastic": sampler.elastic,
            "sampler.lanes": sampler.lanes if planner.has_lanes else None,
            "the checksum of the epoch's order": self._checksum[1],
        }

    def encode(self, position: Position) -> dict[str, str]:
        legs = [
            leg.split._asdict() | {"steps": leg.steps, "lost": leg.lost} for leg in position.legs
        ]
        state = {
            "version": VERSION,
            "epoch": position.epoch,
            "ended": position.ended,
            "legs": legs,
            "data": self._data,
            "order": self._order(position.epoch) if legs else {},
        }
        return {KEY: json.dumps(state)}

    def decode(self, saved: Any) -> Position:
        """Return the position. A state of other data, or of another order, is refused."""
        if isinstance(saved, Mapping) and not saved:
            return Position(0)
        state = _parsed(saved)
        _refuse_changes(state.data, self._data, "To start anew, do not load it.")
        if state.legs:
            advice = "That can change only between epochs."
            _refuse_changes(state.order, self._order(state.epoch), advice)
        legs = (
            Leg(Split(leg.world, leg.batch_size, leg.tail, leg.drop_last), leg.steps, leg.lost)
            for leg in state.legs
        )
        return Position(state.epoch, tuple(legs), state.ended)


def _parsed(saved: Any) -> _State:
    try:
        state = json.loads(saved[KEY])
        if (version := state["version"]) != VERSION:
            raise UsageError(
                f"This state has version {version}, and this dlexp reads {VERSION}. Upgrade dlexp."
            )
        return _State.model_validate(state)
    except (TypeError, LookupError, ValueError, ValidationError):
        raise UsageError(
            f"load_state_dict takes what state_dict() of dlexp's batches returned: a dict with "
            f"the key {KEY!r}. This {type(saved).__name__} is something else, or is damaged."
        ) from None


def _refuse_changes(saved: dict[str, Any], now: dict[str, Any], advice: str) -> None:
    for name, value in now.items():
        if saved.get(name) != value:
            raise UsageError(
                f"This state does not fit these batches: {name} was {saved.get(name)}, and is now "
                f"{value}. {advice}"
            )
