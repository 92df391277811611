"""Load numba, and compile kernels with it. Other modules import numba's names from here."""

import hashlib
import inspect
import logging
import os
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dlexp.native.environment import defaults_restored
from dlexp.seeding import hashing

with defaults_restored(including_print=True):
    import llvmlite
    import numba
    from numba.core import cgutils, serialize
    from numba.core.caching import FunctionCache
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import cpu_target
    from numba.extending import intrinsic, register_jitable

    with global_compiler_lock:  # numba would import its types only when it first compiles
        cpu_target.typing_context.refresh()
        cpu_target.target_context.refresh()

__all__ = ["cgutils", "compiled", "compiled_with", "inlined", "intrinsic", "numba"]

_USED_BY_ALL = (__file__, str(Path(__file__).with_name("__init__.py")), hashing.__file__)
_CHECKSUM_BYTES = 32

register_jitable(hashing.scramble)
inlined = numba.njit(error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True)


def compiled_with(*used: Any, nogil: bool = True) -> Callable[[Any], Any]:
    """Return a decorator that compiles a function to run without the GIL, and keeps it on disk.

    Args:
        used: The modules, or their functions and classes, whose code or constants the kernel
            takes in. A change to their files compiles it anew, as a change to its own file does.
        nogil: Pass False for a function that takes under a microsecond. It then keeps the GIL,
            because getting the GIL back from another thread would take far longer.

    Example:
        @compiled_with(codes, colour.blend)
        def sharpen(planes): ...
    """

    def decorate(function: Any) -> Any:
        kernel = numba.njit(nogil=nogil, error_model="numpy")(function)
        if kernel is function:  # NUMBA_DISABLE_JIT is set
            return function
        compile_signature = kernel.compile

        def compile_with_defaults(signature: Any) -> Any:
            with global_compiler_lock, defaults_restored(including_print=False):
                return compile_signature(signature)

        kernel.compile = compile_with_defaults
        files = [inspect.getfile(getattr(thing, "py_func", thing)) for thing in (function, *used)]
        try:
            kernel._cache = _KernelCache(function, [*files, *_USED_BY_ALL])
        except (RuntimeError, OSError):  # numba found no folder that it can write
            _warn_that_nothing_is_kept()
        return kernel

    return decorate


compiled = compiled_with()


@cache
def _warn_that_nothing_is_kept() -> None:
    logging.getLogger("dlexp").warning(
        "dlexp cannot keep its compiled kernels, since their folder is read-only or full. Each "
        "start compiles them again, which takes a while. Set NUMBA_CACHE_DIR to a folder that can "
        "be written."
    )


@cache
def _file_digest(file: str) -> bytes:
    """Read a source file once, at import, so that an upgrade under a running program is no edit."""
    return hashlib.sha256(Path(file).read_bytes()).digest()


class _KernelFiles:
    """Stores each signature of one kernel in a file of its own, which starts with a checksum.

    The checksum covers the machine code and the sources that it was compiled from, so a damaged
    file and a stale one both count as missing. numba's own store has a separate index and no
    checksum: after a failed write, its index can point at the code of an older source.
    """

    def __init__(self, prefix: Path, sources: list[str]) -> None:
        self._prefix = prefix
        versions = f"{numba.__version__} {llvmlite.__version__} {np.__version__}"
        self._origin = b"".join(map(_file_digest, sources)) + versions.encode()

    def _path(self, key: Any) -> Path:
        signature, cpu, _ = key
        variant = repr((signature, cpu, numba.config.BOUNDSCHECK, int(numba.config.OPT)))
        return Path(f"{self._prefix}.{hashlib.sha256(variant.encode()).hexdigest()[:16]}.nbc")

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._origin + payload).digest()

    def load(self, key: Any) -> Any:
        stored = self._path(key).read_bytes()
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != self._checksum(payload):
            return None
        stored_key, code = pickle.loads(payload)
        return code if stored_key == key else None

    def save(self, key: Any, code: Any) -> None:
        path, payload = self._path(key), serialize.dumps((key, code))
        partial = Path(f"{path}.{uuid.uuid4().hex[:16]}.partial")
        try:
            partial.write_bytes(self._checksum(payload) + payload)
            os.replace(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """numba's cache of one function, in which no fault of the disk stops the kernel."""

    def __init__(self, function: Any, sources: list[str]) -> None:
        super().__init__(function)
        # numba's name for the file holds the function's line number, which is left out here so
        # that the file of an edited kernel replaces the old one.
        name, _, rest = self._impl.filename_base.rpartition("-")
        prefix = Path(self.cache_path, f"{name}.{rest.partition('.')[2]}")
        self._cache_file = _KernelFiles(prefix, sources)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # whatever is wrong with the file, compiling anew mends it
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError:
            _warn_that_nothing_is_kept()
