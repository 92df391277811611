"""Modules of the first release can still be imported under their names of then."""

from importlib import import_module

import pytest

from dlexp.moved import MOVED, RENAMED


def test_each_old_module_has_the_very_classes_of_today():
    from dlexp.input.rank import RankInput

    modules = [import_module(f"dlexp.{name}") for name in MOVED]
    assert all(any(hasattr(module, old) for module in modules) for old in RENAMED)
    assert import_module("dlexp.runner.rig").Rig is RankInput
    with pytest.raises(ModuleNotFoundError):
        import_module("dlexp.runner.absent")
