"""The cache of compiled kernels, and compiling in a process that a script has changed.

The kernels here are tiny, and go through the same decorators as dlexp's own.
"""

import builtins
import importlib
import logging
import resource
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from dlexp.native import compiler
from tests.support import python

KERNEL = """
import tiny_constants
from dlexp.native import compiled_with

@compiled_with(tiny_constants)
def kernel(n):
    return max(n, 0) * {factor} + tiny_constants.OFFSET
"""


@pytest.fixture
def start(monkeypatch):
    """Return a function that imports the kernel afresh, as a new process would, and calls it."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(compiler.numba.config, "CACHE_DIR", "")
    compiler._warn_that_nothing_is_kept.cache_clear()

    def start(factor=2, offset=0, n=10):
        for name, text in {
            "tiny_constants": f"OFFSET = {offset}",
            "tiny_kernel": KERNEL.format(factor=factor),
        }.items():
            Path(f"{name}.py").write_text(text)
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        compiler._file_digest.cache_clear()
        kernel = importlib.import_module("tiny_kernel").kernel
        return kernel(n), "loaded" if kernel.stats.cache_hits else "compiled"

    return start


def cached_files():
    return sorted(Path("__pycache__").iterdir())


def test_each_signature_is_compiled_once(start):
    assert [start(), start(n=0.25)] == [(20, "compiled"), (0.5, "compiled")]
    assert [start(), start(n=0.25)] == [(20, "loaded"), (0.5, "loaded")]


def test_an_edit_of_any_source_compiles_anew_and_replaces_the_file(start, monkeypatch):
    shared = Path("shared.py")
    shared.write_text("# the intrinsics")
    monkeypatch.setattr(compiler, "_USED_BY_ALL", (*compiler._USED_BY_ALL, str(shared)))
    start()
    assert start(factor=3) == (30, "compiled")
    assert start(factor=3, offset=1) == (31, "compiled")
    shared.write_text("# other intrinsics")
    assert start(factor=3, offset=1) == (31, "compiled")
    assert len(cached_files()) == 1


def flipped(data):
    at = data.index(b"\x7fELF") + 80 if b"\x7fELF" in data else len(data) // 2
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data)), flipped],
    ids=["emptied", "cut", "zeroed", "one bit"],
)
def test_a_damaged_file_is_compiled_anew_and_mended(start, damage):
    start()
    (file,) = cached_files()
    file.write_bytes(damage(file.read_bytes()))
    assert [start(), start()] == [(20, "compiled"), (20, "loaded")]


def test_the_file_of_another_signature_is_not_run(start):
    start(), start(n=0.25)
    one, other = cached_files()
    contents = one.read_bytes(), other.read_bytes()
    one.write_bytes(contents[1]), other.write_bytes(contents[0])
    assert [start(), start(n=0.25)] == [(20, "compiled"), (0.5, "compiled")]


def test_a_file_that_can_be_neither_read_nor_replaced_costs_only_time(start, caplog):
    start()
    (file,) = cached_files()
    file.unlink()
    (file / "in the way").mkdir(parents=True)
    assert [start(), start()] == [(20, "compiled")] * 2
    assert caplog.text.count("Set NUMBA_CACHE_DIR") == 1


def test_old_code_never_runs_after_a_save_that_met_a_full_quota(start, caplog):
    start()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # room for all but the code
    try:
        while_full = start(factor=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [while_full, start(factor=3)] == [(30, "compiled")] * 2
    assert "Set NUMBA_CACHE_DIR" in caplog.text and len(cached_files()) == 1


def test_code_without_bounds_checks_is_not_used_where_they_are_asked_for(start, monkeypatch):
    start()
    monkeypatch.setattr(compiler.numba.config, "BOUNDSCHECK", 1)
    assert start() == (20, "compiled")


def test_a_scripts_settings_neither_stop_compiling_nor_change(start, monkeypatch, caplog):
    def own_max(*values, original=max, **options):
        return original(*values, **options)

    monkeypatch.setattr(builtins, "max", own_max)
    caplog.set_level(logging.DEBUG)
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        filters = list(warnings.filters)
        assert start() == (20, "compiled")
        assert warnings.filters == filters and np.geterr()["over"] == "raise"
    assert builtins.max is own_max and not caplog.records
    assert logging.getLogger("numba").level == logging.NOTSET


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "builtins.print = functools.partial(print, flush=True); warnings.simplefilter('error')",
        "gc.freeze(); builtins.print = lambda *values, **options: None",
    ],
)
def test_numba_loads_after_print_was_replaced(change):
    Path("tiny_constants.py").write_text("OFFSET = 1")
    Path("tiny_kernel.py").write_text(KERNEL.format(factor=2))
    code = f"""
import builtins, functools, gc, sys, warnings
{change}
own_print = print
from tiny_kernel import kernel
sys.stdout.write(f"{{kernel(10)}} {{print is own_print}}")
"""
    assert python(code) == "21 True"
