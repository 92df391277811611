"""The user's `dataset.decode` and `dataset.collate_fn`, which take the place of all other kinds."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from dlexp import given
from dlexp.contracts import OWN_DATA, Batch, Rows, Scope
from dlexp.errors import DlexpError, SampleError, describe
from dlexp.fields.base import Kind, Setting, Values
from dlexp.index import Array
from dlexp.runtime.user_code import build, call
from dlexp.seeding import derive, drawing, reseed
from dlexp.tally import Tally


def _function(named: str | dict[str, Any], key: str) -> Callable[[Any], Any]:
    """Return the user's function that the config names.

    A target that still needs an argument is that function. Any other target is a class or a
    factory, and is called to get it.
    """
    config = {"_target_": named} if isinstance(named, str) else named
    advice = "Name a function of one argument, or a class whose objects are called so."
    function = build(config | {"_partial_": True}, key, advice)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return function  # type: ignore[no-any-return]
    return build(config | {"_partial_": False}, key, advice)  # type: ignore[no-any-return]


class OwnDecode(Kind):
    """Calls `dataset.decode` with a dict of each sample's raw fields."""

    task_rows = 8
    own_code = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        assert setting.options.decode is not None
        self._objects = given.current()
        self._decode = _function(setting.options.decode, "dataset.decode")
        named = setting.options.collate_fn
        self._collate = _function(named, "dataset.collate_fn") if named else default_collate

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self._objects, self.setting)

    @property
    def collate_draws(self) -> bool:
        return self.setting.options.collate_fn is not None

    def rows(self, values: Values, ids: Array, scope: Scope) -> Rows:
        made, seed = [], self.setting.context.seed
        scope.tally.lap("decode")
        with drawing(seed), scope.tally.own_code("dataset"):
            for at, sample in enumerate(ids.tolist()):
                raw = {name: column[at] for name, column in values.items()}
                raw = {n: bytes(v) if isinstance(v, memoryview) else v for n, v in raw.items()}
                reseed(derive(seed, scope.epoch, sample))
                try:
                    made.append(call(self._decode, raw))
                except Exception as error:
                    place = self.setting.place(sample)
                    raise SampleError(
                        f"dataset.decode failed on {place}: {describe(error)}"
                    ) from error
        return {OWN_DATA: made}

    def collate(self, batch: Batch, tally: Tally) -> None:
        try:
            batch[OWN_DATA] = call(self._collate, batch[OWN_DATA])
        except Exception as error:
            raise DlexpError(
                f"Cannot collate the batch with {self.setting.place(int(batch['id'][0]))}: "
                f"{describe(error)}. Check dataset.collate_fn."
            ) from error


def _rebuilt(objects: Any, setting: Setting) -> OwnDecode:
    """Build the kind in another process, where the config may name objects passed from Python."""
    with given.offered(objects):
        return OwnDecode(setting)
