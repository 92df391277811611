"""The user's own `dataset.decode` and `dataset.collate_fn`, in place of the kinds."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import default_collate

from dlexp.contracts import OWN_DATA, Batch, Rows, Scope
from dlexp.errors import DlexpError, SampleError, describe
from dlexp.formats.base import Place, Values
from dlexp.index import Array
from dlexp.runtime.user_code import build, call
from dlexp.seeding import derive, drawing, reseed

if TYPE_CHECKING:
    from dlexp.datasets.records import Records


def _function(named: str | dict[str, Any], key: str) -> Callable[[Any], Any]:
    """A target that needs one more argument is the function. Any other is called to make it."""
    config = {"_target_": named} if isinstance(named, str) else named
    advice = "Name a function of one argument, or a class whose objects are called so."
    function = build(config | {"_partial_": True}, key, advice)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return function  # type: ignore[no-any-return]
    return build(config | {"_partial_": False}, key, advice)  # type: ignore[no-any-return]


class OwnDecode:
    def __init__(self, options: "Records", place: Place, seed: int) -> None:
        assert options.decode is not None
        self._place, self._seed = place, seed
        self._decode = _function(options.decode, "dataset.decode")
        named = options.collate_fn
        self._collate = _function(named, "dataset.collate_fn") if named else default_collate

    def rows(self, values: Values, ids: Array, scope: Scope) -> Rows:
        made = []
        scope.tally.lap("decode")
        with drawing(self._seed), scope.tally.own_code("dataset"):
            for at, sample in enumerate(ids.tolist()):
                raw = {name: column[at] for name, column in values.items()}
                raw = {n: bytes(v) if isinstance(v, memoryview) else v for n, v in raw.items()}
                reseed(derive(self._seed, scope.epoch, sample))
                try:
                    made.append(call(self._decode, raw))
                except Exception as error:
                    place = self._place(sample)
                    raise SampleError(
                        f"dataset.decode failed on {place}: {describe(error)}"
                    ) from error
        return {OWN_DATA: made}

    def collate(self, batch: Batch) -> None:
        try:
            batch[OWN_DATA] = call(self._collate, batch[OWN_DATA])
        except Exception as error:
            raise DlexpError(
                f"Cannot collate the batch with {self._place(int(batch['id'][0]))}: "
                f"{describe(error)}. Check dataset.collate_fn."
            ) from error
